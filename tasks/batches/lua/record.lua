-- Note lines' jobs before they are submitted, so that the next feeder looks for them.
local batch = held_batch()
if not batch then return nil end
local flight = key('flight', batch.id)
while has_more() do
  local line, offset, entry = take(), take(), take()
  if pass_line(batch, line, offset) or call('HEXISTS', flight, line) == 1 then
    call('HSET', flight, line, entry)
  end
end
return 1
