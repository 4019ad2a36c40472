-- Pause or resume an open batch; or validating -> cancelled, in_progress -> cancelling.
local batch, verb = fetch_batch(take()), take()
if not batch or (batch.status ~= 'validating' and batch.status ~= 'in_progress') then return end
if verb == 'pause' then
  call('HSETNX', batch.key, 'paused', now)
  return
end
call('HDEL', batch.key, 'paused')
if verb == 'cancel' then
  move_batch(batch, 'cancelling')
  if batch.status == 'validating' then close_batch(batch, 'cancelled') end
end
