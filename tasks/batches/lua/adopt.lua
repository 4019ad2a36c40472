-- Lease a batch that has no feeder, if there is one, and answer its id and its takeovers.
-- Also forget files and batches that expired.
local expiry = key('catalogue', 'expiry')
for _, entry in ipairs(call('ZRANGEBYSCORE', expiry, '-inf', now, 'LIMIT', 0, 1000)) do
  erase_listed(entry:match('^(%S+) (%S+) (.*)$'))
end

local id = call('ZRANGEBYSCORE', FEEDING, '-inf', NOW, 'LIMIT', 0, 1)[1]
local batch = id and fetch_batch(id)
if id and not batch then call('ZREM', FEEDING, id) end
if not batch then return nil end
call('HSET', batch.key, 'lease', take())
call('ZADD', FEEDING, now + LEASE_MS, id)
return {id, call('HINCRBY', batch.key, 'takeovers', batch.lease and 1 or 0)}
