-- The feeder got somewhere, so the batch is not what ended those before it.
local batch = held_batch()
if not batch then return nil end
call('HDEL', batch.key, 'takeovers')
return 1
