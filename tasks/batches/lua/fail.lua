-- validating | in_progress | cancelling -> failed, when the input cannot be used.
local batch = held_batch()
if not batch then return nil end
call('HSET', batch.key, 'faults', take())
close_batch(batch, 'failed')
return 1
