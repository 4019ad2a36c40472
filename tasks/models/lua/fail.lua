-- A supervisor cannot load a model. Fail some of its waiting jobs, unless it has a worker or another
-- supervisor may yet load it.
local me, name, problem = take(), take(), take()
for _, status in ipairs(others_statuses(me, name)) do
  if state_of(status) ~= 'failed' then return end
end
if loading_names()[name] then return end
for _, queue in ipairs(call('ZRANGE', key('models'), 0, -1)) do
  if is_served(queue) == name and count_live_workers(queue) == 0 then
    fail_waiting(queue, MAX_JOBS_PER_CALL, problem)
  end
end
