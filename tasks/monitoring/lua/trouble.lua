-- Replace what a worker last said of why it takes no jobs. It lapses unless it is said again.
local troubles, before, trouble, ms = key('troubles'), take(), take(), tonumber(take())
call('ZREM', troubles, before)
call('ZREMRANGEBYSCORE', troubles, '-inf', now)
if trouble ~= '' then
  call('ZADD', troubles, now + ms, trouble)
  call('PEXPIRE', troubles, ms)
end
