-- An autoscaler starts these models' workers. That holds until it has not been said for a while.
call('ZREMRANGEBYSCORE', key('expected'), '-inf', now - 1)
while has_more() do call('ZADD', key('expected'), now + FORGET_MS, take()) end
