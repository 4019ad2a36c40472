-- Set how long a supervised model may be idle, in milliseconds from now on. -1 means no limit.
local name, ms = take(), take()
local status = statuses()[name]
if status then call('HSET', key('keep_alive'), name, ms .. ' ' .. NOW) end
