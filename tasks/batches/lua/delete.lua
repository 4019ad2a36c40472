-- Erase a batch with its jobs, its results and the files that were made for it. One that is open
-- is cancelled first. Answers whether jobs are left, for another call.
local batch = fetch_batch(take())
if not batch then return 0 end
if call('SISMEMBER', key('open_batches', batch.owner), batch.id) == 1 then
  -- Its feeder stops. If the caller dies, another ends it as cancelled.
  call('HDEL', batch.key, 'lease')
  call('ZADD', FEEDING, now + LEASE_MS, batch.id)
  move_batch(batch, 'cancelling')
  local left = MAX_JOBS_PER_CALL
  for _, entry in ipairs(call('HVALS', key('flight', batch.id))) do
    for _, id in ipairs(cjson.decode(entry).jobs) do
      if erase(id) then left = left - 1 end
      if left == 0 then return 1 end
    end
  end
  close_batch(batch, 'cancelled')
end
local own = {batch.output, batch.error, batch.table, batch.table and batch.input, batch.earlier}
for _, id in ipairs(own) do
  if call('EXISTS', key('users', id)) == 0 then erase_listed('file', id, batch.owner) end
end
if batch.idempotency then call('DEL', key('idempotency', batch.idempotency)) end
erase_listed('batch', batch.id, batch.owner)
return 0
