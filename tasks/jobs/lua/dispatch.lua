-- Shared: which workers are told of the jobs that have come to wait.

-- Up to `most` of the workers that have free slots, those with most first.
local function workers_with_room(queue, most)
  local found = call('ZREVRANGEBYSCORE', key('free', queue), '+inf', 1, 'WITHSCORES', 'LIMIT', 0, most)
  local workers = {}
  for i = 1, #found, 2 do
    local worker = hash(key('worker', found[i]), {'offer', 'low_slots'})
    worker.id, worker.free = found[i], tonumber(found[i + 1])
    if worker.offer then workers[#workers + 1], worker.offer = worker, parse_offer(worker.offer) end
  end
  return workers
end

-- Share out the jobs that have come to wait in this call among the workers' free slots: each to its
-- home, or else to the worker that has most. Answers each worker that is to get a Celery message,
-- with how many jobs it is to claim besides its own.
local function messages_to_send()
  local MAX_WORKERS, messages, to = 32, {}, {}
  local function promise(worker, jobs)
    if not to[worker] then
      to[worker] = {worker, 0}
      messages[#messages + 1] = to[worker]
    end
    to[worker][2] = to[worker][2] + jobs
  end

  for queue, arrived in pairs(memo.arrived or {}) do
    local jobs = {}
    for _, job in ipairs(arrived) do
      local home = job.seeks_home and affinity.assign(job)
      if home then promise(home, 0) else jobs[#jobs + 1] = job end
    end
    local workers = jobs[1] and workers_with_room(queue, math.min(MAX_WORKERS, #jobs + 3)) or {}
    for _, job in ipairs(#workers > 0 and jobs or {}) do
      local best
      -- Ties rotate, or under a light load one worker would become every conversation's home.
      for turn = 1, #workers do
        local worker = workers[(turn + job.order) % #workers + 1]
        if worker.free > (best and best.free or 0) and meets(worker.offer, job) then best = worker end
      end
      if best then
        local is_own = job.seeks_home and affinity.reserve(job, best)
        best.free = best.free - 1
        promise(best.id, is_own and 0 or 1)
      end
    end
    for _, worker in ipairs(workers) do
      if to[worker.id] then call('ZADD', key('free', queue), worker.free, worker.id) end
    end
  end
  return messages
end
