-- Note why a batch waits, or 'null'. Its window may stand still from this call to the next.
local batch = held_batch()
if not batch then return nil end
local reason, stops_window = take(), take() == '1'
local since = tonumber(call('HGET', batch.key, 'waited_at')) or now
call('HINCRBY', batch.key, 'deadline', string.format('%d', math.max(0, now - since)))
call('HSET', batch.key, 'waiting_reason', reason, 'waited_at', stops_window and NOW or '')
return 1
