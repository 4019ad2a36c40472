-- Note lines' jobs before they are submitted, so that the next feeder looks for them.
local batch = held_batch()
if not batch then return nil end
local flight, fields, last, offset = key('flight', batch.id), {}, batch.line, nil
local unread = key('unread', batch.id)
while has_more() do
  local line, ends_at, model, entry = take(), take(), take(), take()
  local is_next = tonumber(line) > tonumber(last)
  if is_next then
    last, offset = line, ends_at
    add_to(unread, call('HEXISTS', unread, model) == 1 and model or '', -1)
  end
  if is_next or call('HEXISTS', flight, line) == 1 then
    fields[#fields + 1], fields[#fields + 2] = line, entry
  end
end
if #fields > 0 then call('HSET', flight, unpack(fields)) end
pass_line(batch, last, offset)
return 1
