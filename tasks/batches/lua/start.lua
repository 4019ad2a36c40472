-- validating -> in_progress, if the key has room for a short result of each line.
local batch = held_batch()
if not batch then return nil end
if batch.status == 'validating' then
  local total = take()
  local refusal = beyond_quota(batch.owner, total * RESERVED_LINE_BYTES)
  if refusal then return refusal end
  if charge_storage(batch.owner, batch.key, total * RESERVED_LINE_BYTES) then
    call('HSET', batch.key, 'reserved', total)
  end
  call('HSET', batch.key, 'total', total, 'model', take(), 'task', take())
  call('HSET', key('unread', batch.id), unpack(ARGV, taken + 1))
  move_batch(batch, 'in_progress')
end
return {'started'}
