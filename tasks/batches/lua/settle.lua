-- Write lines' results, each once, and erase their jobs.
-- With the last line, in_progress | cancelling -> completed | expired | cancelled.
local batch = held_batch()
if not batch then return nil end
local USAGE = {'prompt_tokens', 'completion_tokens', 'cached_tokens'}

-- A result is either `text`, or the `pieces` chunks that were added ahead of this call.
local function write(which, text, pieces, bytes)
  local id = batch[which]
  if pieces == 0 then
    drop_unsettled(id)
    call('RPUSH', key('chunks', id), text)
  end
  if call('HINCRBY', batch.key, which .. '_lines', 1) == 1 then
    add_file(id, batch.owner, batch.id .. '_' .. which .. '.jsonl', 'batch_output', 0, 0)
    use_file(id, batch.id)
  end
  call('HINCRBY', key('file', id), 'bytes', bytes)
  call('HINCRBY', key('file', id), 'chunks', math.max(1, pieces))
  if charge_storage(batch.owner, key('chunks', id), tonumber(bytes)) then unreserve(batch, 1) end
end

local jobs = take()
while has_more() do
  local line, offset, which, text = take(), take(), take(), take()
  local pieces, bytes, used = tonumber(take()), take(), {take(), take(), take()}
  -- Only a call's first result has pieces. A failover may have lost some.
  if pieces > 0 and count_unsettled(batch[which]) ~= pieces then return nil end
  if call('HDEL', key('flight', batch.id), line) == 1 or pass_line(batch, line, offset) then
    write(which, text, pieces, bytes)
    for i, name in ipairs(USAGE) do call('HINCRBY', batch.key, name, used[i]) end
  end
end
for id in jobs:gmatch('%S+') do
  local job = fetch(id)
  if job then erase(job) end
end
call('HDEL', batch.key, 'takeovers')

local written = hash(batch.key, {'output_lines', 'error_lines'})
if (written.output_lines or 0) + (written.error_lines or 0) >= tonumber(batch.total) then
  local is_cancelled = batch.status == 'cancelling'
  close_batch(batch, is_cancelled and 'cancelled' or batch.overdue and 'expired' or 'completed')
end
return 1
