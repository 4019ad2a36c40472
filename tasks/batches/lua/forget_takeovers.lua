-- Reset a batch's takeovers. Its feeder has made progress, so the batch did not kill earlier ones.
local batch = held_batch()
if not batch then return nil end
call('HDEL', batch.key, 'takeovers')
return 1
