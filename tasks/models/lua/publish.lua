-- A worker starts: store its model and its offer. A queue that had no live worker becomes the
-- newest of its name. The name's template and defaults are those of the worker that started last,
-- but a joined machine replaces only what such a machine stored, or its word would outlast revoking it.
local queue, name, offer, loader, is_remote = take(), take(), take(), take(), take()
local model = key('model', queue)
if count_live_workers(queue) == 0 then
  call('HSET', model, 'order', call('HINCRBY', key('store'), 'sequence', 1))
end
local is_stored = call('HEXISTS', model, 'tokenizer') == 1
if is_remote == '0' or not is_stored or call('HGET', model, 'is_remote') == '1' then
  call('HSET', model, 'is_remote', is_remote, unpack(ARGV, taken + 1))
end
call('HSET', model, 'seen', now, 'joined', now)
call('HDEL', model, 'removed')
call('ZADD', key('models'), now, queue)
call('ZADD', key('offers', queue), now, offer)
call('ZREM', key('loading'), loader .. ' ' .. name)
drop_old_offers(queue)
