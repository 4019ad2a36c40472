-- A worker starts: store its model and its offer. A queue that had no live worker becomes the
-- newest of its name. The name's template and defaults are those of the worker that started last.
local queue, name, offer, loader = take(), take(), take(), take()
local model = key('model', queue)
if count_live_workers(queue) == 0 then
  call('HSET', model, 'order', call('HINCRBY', key('store'), 'sequence', 1))
end
call('HSET', model, 'seen', now, 'joined', now, unpack(ARGV, taken + 1))
call('HDEL', model, 'removed')
call('ZADD', key('models'), now, queue)
call('ZADD', key('offers', queue), now, offer)
call('ZREM', key('loading'), loader .. ' ' .. name)
drop_old_offers(queue)
