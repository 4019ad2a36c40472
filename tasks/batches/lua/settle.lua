-- Write lines' results, each once, and erase their jobs.
-- With the last line, in_progress | cancelling -> completed | expired | cancelled.
local batch = held_batch()
if not batch then return nil end
local USAGE = {'prompt_tokens', 'completion_tokens', 'cached_tokens', 'cut_short'}
local jobs, flight, added = take(), key('flight', batch.id), {}

-- A result is either `text`, or the `pieces` chunks that were added ahead of this call.
while has_more() do
  local line, offset, which, text, reason = take(), take(), take(), take(), take()
  local pieces, bytes, used = tonumber(take()), take(), {take(), take(), take(), take()}
  -- Only a call's first result has pieces. A failover may have lost some.
  if pieces > 0 and count_unsettled(batch[which]) ~= pieces then return nil end
  if call('HDEL', flight, line) == 1 or pass_line(batch, line, offset) then
    added[which] = added[which] or {lines = 0, bytes = 0, pieces = pieces}
    local file = added[which]
    file.lines, file.bytes = file.lines + 1, file.bytes + bytes
    if pieces == 0 then file[#file + 1] = text end
    for i, name in ipairs(USAGE) do add_to(batch.key, name, used[i]) end
    if reason ~= '' then
      add_to(batch.key, 'failures', 1)
      call('HSETNX', batch.key, 'first_failure', reason)
    end
  end
end

for which, file in pairs(added) do
  local id = batch[which]
  if file.pieces == 0 then drop_unsettled(id) end
  if #file > 0 then call('RPUSH', key('chunks', id), unpack(file)) end
  if call('HINCRBY', batch.key, which .. '_lines', file.lines) == file.lines then
    add_file(id, batch.owner, batch.id .. '_' .. which .. '.jsonl', 'batch_output', 0, 0)
    use_file(id, batch.id)
  end
  call('HINCRBY', key('file', id), 'bytes', string.format('%d', file.bytes))
  call('HINCRBY', key('file', id), 'chunks', file.pieces + #file)
  if charge_storage(batch.owner, key('chunks', id), file.bytes) then unreserve(batch, file.lines) end
end
for id in jobs:gmatch('%S+') do erase(id) end
call('HDEL', batch.key, 'takeovers')

local written = hash(batch.key, {'output_lines', 'error_lines'})
if (written.output_lines or 0) + (written.error_lines or 0) >= tonumber(batch.total) then
  local is_cancelled = batch.status == 'cancelling'
  close_batch(batch, is_cancelled and 'cancelled' or batch.overdue and 'expired' or 'completed')
end
return 1
