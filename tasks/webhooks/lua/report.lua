-- pending -> delivered | failed, or pending until the next try. Answers which.
local DAY_MS = 24 * 3600 * 1000
local id, try, status, pause_ms, problem = take(), take(), take(), tonumber(take()), take()
local delivery = hash(key('delivery', id), {'subject', 'created', 'tries', 'receiver', 'owner'})
-- A try that was overtaken by a later one counts only if it got through.
if not delivery.subject or (delivery.tries ~= try and status ~= 'delivered') then return nil end

for _, tries in ipairs(delivery.receiver and tries_of(delivery.receiver) or {}) do
  call('ZREM', tries, id)
end
local last_chance, next_try = delivery.created + DAY_MS, 'null'
if status == 'pending' and now >= last_chance then status = 'failed' end
if status == 'pending' then
  local due = math.min(now + pause_ms, last_chance)
  call('ZADD', key('deliveries'), due, id)
  next_try = string.format('%.3f', due / 1000)
else
  call('ZREM', key('deliveries'), id)
  call('DEL', key('delivery', id))
  free_storage(delivery.owner or '', key('delivery', id))
  if call('EXISTS', JOB .. id) == 1 then archive.await('job', id) end
end
if call('EXISTS', delivery.subject) == 1 then
  call('HSET', delivery.subject, 'delivery', table.concat({
    '{"status":"', status, '","attempts":', delivery.tries, ',"last_error":', problem,
    ',"last_attempt_at":', string.format('%.3f', now / 1000), ',"next_attempt_at":', next_try, '}',
  }))
end
return status
