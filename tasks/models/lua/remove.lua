-- Mark a name's queues as removed, and fail some of their jobs. The reaper deletes them after.
-- Answers how many jobs failed, or -1 if the name has a worker.
local name, queues, failed = take(), {}, 0
for _, queue in ipairs(call('ZRANGE', key('models'), 0, -1)) do
  if call('HGET', key('model', queue), 'name') == name then
    if count_live_workers(queue) > 0 then return -1 end
    queues[#queues + 1] = queue
  end
end
if loading_names()[name] or statuses()[name] then return -1 end
call('HDEL', key('stamps'), name)
call('HDEL', key('orders'), name)
if call('HGET', key('store'), 'default_model') == name then
  call('HDEL', key('store'), 'default_model')
end
for _, queue in ipairs(queues) do
  call('HSET', key('model', queue), 'removed', now)
  failed = failed + fail_waiting(queue, MAX_JOBS_PER_CALL, MODEL_REMOVED)
end
return failed
