-- Once a second: retire the models that were removed, replaced or left unused, and forget workers.
-- Answers as the reaper's other steps do: no Celery messages, and whether more jobs are left to end.
local UNUSED_MS = 7 * 24 * 3600 * 1000
local was_away, left = take() == '1', MAX_JOBS_PER_CALL

local function fail_some(queue, problem)
  if left > 0 then left = left - fail_waiting(queue, left, problem) end
end

local models, served = {}, {}
local used = call('ZRANGE', key('models'), 0, -1, 'WITHSCORES')
for i = 1, #used, 2 do
  local model = hash(key('model', used[i]), {'name', 'seen', 'removed'})
  model.queue, model.used = used[i], math.max(tonumber(used[i + 1]), tonumber(model.seen))
  models[#models + 1] = model
  if count_live_workers(model.queue) > 0 then served[model.name] = true end
end
call('ZREMRANGEBYSCORE', key('loading'), '-inf', now - 1)

local function delete_if_empty(queue)
  if call('EXISTS', key('waiting', queue), key('workers', queue)) > 0 then return end
  for _, offer in ipairs(known_offers(queue)) do drop_offer(queue, offer.text) end
  call('ZREM', key('models'), queue)
  call('DEL', key('model', queue))
end

-- Of a model that is loaded on demand or by an autoscaler, the identity that was served last stays.
local function is_on_a_list(model)
  for _, other in ipairs(models) do
    if other.name == model.name and tonumber(other.seen) > tonumber(model.seen) then return false end
  end
  return statuses()[model.name] or call('HEXISTS', key('added'), model.name) == 1
    or (tonumber(call('ZSCORE', key('expected'), model.name)) or 0) >= now
end

-- A silent worker is forgotten only once its jobs have been requeued.
local function forget_silent_workers(queue, before)
  for _, id in ipairs(call('ZRANGEBYSCORE', key('workers', queue), '-inf', before)) do
    if call('EXISTS', key('running', id)) == 0 then forget_worker(queue, id) end
  end
end

for _, model in ipairs(models) do
  local queue = model.queue
  forget_silent_workers(queue, model.removed and now - 1 or now - FORGET_MS + LEASE_MS)
  drop_old_offers(queue)
  if model.removed then
    fail_some(queue, MODEL_REMOVED)
    delete_if_empty(queue)
  elseif served[model.name] and now - model.seen > FORGET_MS then
    if was_away then
      call('HSET', key('model', queue), 'seen', now - FORGET_MS + 60000)
    elseif count_live_workers(queue) == 0 then
      fail_some(queue, failure('model_changed', 'The model was replaced, and no'
        .. ' worker has served the revision of this job for ten minutes. Submit it again.'))
      delete_if_empty(queue)
    end
  elseif now - model.used > UNUSED_MS and not is_on_a_list(model) then
    delete_if_empty(queue)
  end
end

-- A job that left a full context for a longer one ends there after all, if that offer goes.
for _, id in ipairs(call('SRANDMEMBER', key('outgrown'), left)) do
  local job = fetch(id)
  if job and job.status == 'queued' and not first_to_meet(known_offers(job.queue), job) then
    finish(job, 'completed', 'length')
  end
  if not (job and is_open(job)) then call('SREM', key('outgrown'), id) end
end
return {{}, left == 0 and 1 or 0}
