-- The chosen default, the names that are loading, and each queue: its name, key, edition, known
-- offers, live workers and waiting jobs, when it last had a worker, its order, its task, and the
-- dimensions of its vectors. Then each supervised model's name, status and last order, and the
-- added and the expected names.
-- flags: no-writes
local queues, loading = {}, {}
for _, queue in ipairs(call('ZRANGE', key('models'), 0, -1)) do
  local model = hash(key('model', queue), {'name', 'edition', 'seen', 'order', 'removed',
    'task', 'dimensions'})
  local offers = call('ZRANGE', key('offers', queue), 0, -1)
  if not model.removed then
    queues[#queues + 1] = {model.name, queue, model.edition, offers, count_live_workers(queue),
      call('ZCARD', key('waiting', queue)), model.seen, model.order, model.task,
      tonumber(model.dimensions)}
  end
end
for name in pairs(loading_names()) do loading[#loading + 1] = name end
local supervised = {}
local function list(name, status)
  supervised[#supervised + 1] = {name, status, call('HGET', key('orders'), name) or '0 none'}
end
for name, status in pairs(statuses()) do list(name, status) end
local added = call('HKEYS', key('added'))
-- A supervisor has yet to see a model that was added just now.
for _, name in ipairs(#live_supervisors() > 0 and added or {}) do
  if not statuses()[name] then list(name, 'loading {"state":"loading"}') end
end
return {call('HGET', key('store'), 'default_model') or '', loading, queues, supervised, added,
  call('ZRANGEBYSCORE', key('expected'), NOW, '+inf')}
