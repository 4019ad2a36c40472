-- A worker stops on purpose, so it will not count as missing.
local queue, worker = take(), take()
forget_worker(queue, worker)
call('HDEL', key('present'), worker)
if call('EXISTS', key('running', worker)) == 0 then call('ZREM', LEASES, worker) end
