-- Lease a batch that has no feeder, if there is one, and answer its id and its takeovers.
-- Also forget files and batches that expired.
even_when_full()
local expiry = key('catalogue', 'expiry')
for _, entry in ipairs(redis.call('ZRANGEBYSCORE', expiry, '-inf', now, 'LIMIT', 0, 1000)) do
  erase_listed(entry:match('^(%S+) (%S+) (.*)$'))
end

for _, feeding in ipairs(FEEDING) do
  local id = redis.call('ZRANGEBYSCORE', feeding, '-inf', now, 'LIMIT', 0, 1)[1]
  local batch = id and fetch_batch(id)
  -- An API of format 1 that cancels a batch of embeddings leaves it listed here.
  if batch and batch.status ~= 'cancelled' then
    redis.call('HSET', batch.key, 'lease', take())
    redis.call('ZADD', feeding, now + LEASE_MS, id)
    return {id, redis.call('HINCRBY', batch.key, 'takeovers', batch.lease and 1 or 0)}
  end
  if id then redis.call('ZREM', feeding, id) end
end
return nil
