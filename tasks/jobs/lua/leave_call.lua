-- Erase the note of a call whose client has its answer, or has left.
-- Answers 0 if a retry has the jobs now, since this process was out of reach and seemed dead.
local name, process, ids = key('calls', take()), take(), take()
if (call('HGET', name, ids) or process) ~= process then return 0 end
call('HDEL', name, ids)
return 1
