-- (nothing) -> validating.
-- flags: none
local id, owner, input, idempotency, fingerprint = take(), take(), take(), take(), take()
local window, max_open, sees_all = tonumber(take()), tonumber(take()), take() == '1'
local name = key('batch', id)

if call('EXISTS', name) == 1 then return {'stored', id} end
if idempotency ~= '' then
  local earlier = hash(key('idempotency', idempotency), {'fingerprint', 'ids'})
  if earlier.ids then
    return earlier.fingerprint == fingerprint and {'stored', earlier.ids} or {'key_reused'}
  end
end
local file = hash(key('file', input), {'owner', 'purpose'})
if not file.owner or not (sees_all or file.owner == owner) then return {'gone'} end
if file.purpose ~= 'batch' then return {'not_input'} end
if call('SCARD', key('open_batches', owner)) >= max_open then return {'owner_full'} end
local bytes = RECORD_BYTES + #table.concat(ARGV)
local refusal = refuse_storage(owner, bytes)
if refusal then return refusal end

call('HSET', name, 'status', 'validating', 'owner', owner, 'input', input, 'created', now,
  'deadline', now + window, 'line', 0, 'offset', 0, unpack(ARGV, taken + 1))
if idempotency ~= '' then
  call('HSET', name, 'idempotency', idempotency)
  call('HSET', key('idempotency', idempotency), 'fingerprint', fingerprint, 'ids', id)
end
charge_storage(owner, name, bytes)
use_file(input, id)
-- The files that were made from a table last as long as their batch.
local batch = fetch_batch(id)
for _, made in ipairs(batch.table and {batch.table, input, batch.earlier} or {}) do
  use_file(made, id)
  call('HDEL', key('file', made), 'expires')
end
catalogue('ZADD', 'batch', id, owner)
call('SADD', key('open_batches', owner), id)
call('ZADD', FEEDING, now, id)
return {'stored', id}
