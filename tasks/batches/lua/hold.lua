-- Answers what the feeder is to do now.
local batch = held_batch()
if not batch then return nil end
if batch.status == 'cancelling' then return 'cancel' end
if batch.overdue or tonumber(batch.deadline) <= now then
  call('HSET', batch.key, 'overdue', 1)
  return 'expire'
end
return batch.paused and 'pause' or 'run'
