-- Note the processes that began work on a line and have not ended it.
local batch = held_batch()
if not batch then return nil end
local line, processes = take(), take()
if processes == '' then call('HDEL', key('suspects', batch.id), line)
else call('HSET', key('suspects', batch.id), line, processes) end
return 1
