-- A supervisor says where each of its models stands, or with '0' that it stops.
local id, is_running = take(), take() == '1'
local name = key('supervisor', id)
call('DEL', name)
call('ZREMRANGEBYSCORE', key('supervisors'), '-inf', now - 1)
if not is_running then return call('ZREM', key('supervisors'), id) end
call('ZADD', key('supervisors'), now + LEASE_MS, id)
while has_more() do call('HSET', name, take(), take()) end
call('PEXPIRE', name, FORGET_MS + LEASE_MS)
