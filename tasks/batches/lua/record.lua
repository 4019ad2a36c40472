-- Note lines' jobs before they are submitted, so that the next feeder looks for them.
local batch = held_batch()
if not batch then return nil end
local flight, fields, last, offset = key('flight', batch.id), {}, batch.line, nil
while has_more() do
  local line, ends_at, entry = take(), take(), take()
  local is_next = tonumber(line) > tonumber(last)
  if is_next then last, offset = line, ends_at end
  if is_next or call('HEXISTS', flight, line) == 1 then
    fields[#fields + 1], fields[#fields + 2] = line, entry
  end
end
if #fields > 0 then call('HSET', flight, unpack(fields)) end
pass_line(batch, last, offset)
return 1
