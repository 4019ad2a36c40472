-- The clock, each queue by priority, the counters, the live API processes' readers, and the parts of
-- the backlog: each is a model's name as it was asked for, a task and a number of jobs or lines.
-- Last comes the number of ended jobs that have yet to move to the archive.
-- flags: no-writes
local queues, backlog = {}, {}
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
    local open = call('ZCARD', waiting)
    for _, slots in ipairs(call('HVALS', key('lane_slots', queue))) do open = open + slots end
    backlog[#backlog + 1] = {model, '', open}
  end
end
for _, id in ipairs(call('ZRANGE', FEEDING, 0, -1)) do
  local batch = hash(key('batch', id), {
    'status', 'paused', 'overdue', 'waiting_reason', 'default_model', 'task',
  })
  -- More workers would do nothing for a batch that waits for its key's budget.
  local is_held = batch.paused or batch.overdue or (batch.waiting_reason or 'null') ~= 'null'
  if batch.status == 'in_progress' and not is_held then
    local unread = call('HGETALL', key('unread', id))
    for i = 1, #unread, 2 do
      local model = unread[i] == '' and batch.default_model or unread[i]
      backlog[#backlog + 1] = {model, batch.task or 'generate', tonumber(unread[i + 1])}
    end
  end
end
local readers = {}
for i, api in ipairs(call('ZRANGEBYSCORE', key('apis'), now - API_LIVE_MS, '+inf')) do
  readers[i] = tonumber(call('HGET', key('api', api), 'readers')) or 0
end
local unarchived = call('ZCARD', key('unarchived', 'job'))
return {now, queues, call('HGETALL', key('counters')), readers, backlog, unarchived}
