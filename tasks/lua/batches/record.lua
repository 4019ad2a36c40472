-- Note a line's jobs before they are submitted, so that the next feeder looks for them.
local batch = held_batch()
if not batch then return nil end
local line, offset, entry = take(), take(), take()
local flight = key('flight', batch.id)
if pass_line(batch, line, offset) or redis.call('HEXISTS', flight, line) == 1 then
  redis.call('HSET', flight, line, entry)
end
return 1
