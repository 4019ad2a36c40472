-- The clock, each queue by priority, the counters, and the live API processes' readers.
-- flags: no-writes
local queues = {}
for _, queue in ipairs(call('ZRANGE', key('models'), 0, -1)) do
  local model = is_served(queue)
  local waiting = key('waiting', queue)
  if model then
    for priority = 0, LOW do
      local first, last = priority * BAND, (priority + 1) * BAND - 1
      local oldest = call('ZRANGEBYSCORE', waiting, first, last, 'LIMIT', 0, 1)[1]
      local created = oldest and call('HGET', key('job', oldest), 'created') or now
      local depth = call('ZCOUNT', waiting, first, last)
      queues[#queues + 1] = {model, priority, depth, now - created}
    end
  end
end
local readers = {}
for i, api in ipairs(call('ZRANGEBYSCORE', key('apis'), now - API_LIVE_MS, '+inf')) do
  readers[i] = tonumber(call('HGET', key('api', api), 'readers')) or 0
end
return {now, queues, call('HGETALL', key('counters')), readers}
