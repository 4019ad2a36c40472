-- Shared: sending a job to its home, the worker that has its prefix cached. It is only a hint.
--
-- `prefixes:QUEUE` maps a prefix's hash to one digit and a worker. The worker is the last that ended
-- a job with that prefix. The digit counts the jobs for which it was the longest match. Each turn of
-- a conversation matches a longer prefix, so only one that many jobs share, such as a system prompt,
-- reaches COMMON. It is then ignored, or all those jobs would wait for one worker.
--
-- `homes:QUEUE` maps a waiting job to its home, its time of arrival, and how long it may wait there.

local affinity = {}
do
  local JOB, COMMON = key('job', ''), 8
  -- A table that is full or half an hour old becomes `prefixes:QUEUE:before`. Lookups read both.
  local MAX_PREFIXES, KEPT_MS = 50000, 3600 * 1000
  -- This field of a table has the best speed at which any worker has computed a prompt.
  local PACE, MIN_TIMED_TOKENS = 'ms_per_token', 32
  -- A home with a free slot has DELIVERY_MS to claim the job, which is just over one heartbeat.
  local DELIVERY_MS, MAX_WAIT_MS = 250, 10000
  -- A worker may prefer a job of its own to one that is at most MAX_PASSES submits older. It reads
  -- a lane in pages, and no further than MAX_SEEN jobs.
  local MAX_PASSES, FIRST_PAGE, PAGE, MAX_SEEN = 32, 6, 27, 512

  local function fields_of(job)
    local fields = {PACE}
    for prefix in job.prefixes:gmatch('%S+') do fields[#fields + 1] = prefix end
    return fields
  end

  local function rotate(queue)
    local name, before = key('prefixes', queue), key('prefixes', queue, 'before')
    local left = call('PTTL', name)
    if left > KEPT_MS / 2 and call('HLEN', name) < MAX_PREFIXES then return end
    if left ~= -2 then
      call('UNLINK', before)
      call('RENAME', name, before)
    end
    call('HSET', name, PACE, '')
    call('PEXPIRE', name, KEPT_MS)
  end

  local function pace_of(job)
    local computed = job.prompt_tokens - job.cached
    if job.attempts ~= '1' or computed < MIN_TIMED_TOKENS then return end
    return math.max(0, call('HGET', JOB .. job.id, 'first_token_at') - job.attempt_at) / computed
  end

  -- Note that the worker of an ending job has that job's prefixes.
  function affinity.note(job)
    call('HDEL', JOB .. job.id, 'prefixes')
    if job.status ~= 'running' or job.tokens == job.tokens_before then return end
    rotate(job.queue)
    local name, fields = key('prefixes', job.queue), fields_of(job)
    local entries, pace, changes = call('HMGET', name, unpack(fields)), pace_of(job), {}
    if pace and pace < (tonumber(entries[1]) or math.huge) then changes = {PACE, pace} end
    for i = 2, #fields do
      local entry = (entries[i] or '0'):sub(1, 1) .. job.worker
      if entry ~= entries[i] then changes[#changes + 1], changes[#changes + 2] = fields[i], entry end
    end
    if changes[1] then call('HSET', name, unpack(changes)) end
  end

  -- Answers the worker that has a job's longest known prefix, and how long the job may wait for it.
  -- That is half the time to compute the prefix, less any common part, which every worker will have.
  local function find_home(job)
    local name, fields, home, tokens = key('prefixes', job.queue), fields_of(job), nil, 0
    local entries = call('HMGET', name, unpack(fields))
    local before = call('HMGET', key('prefixes', job.queue, 'before'), unpack(fields))
    for i = 2, #fields do
      local entry = entries[i] or before[i]
      local led = entry and tonumber(entry:sub(1, 1))
      if led == COMMON then
        tokens = tokens - fields[i]:match('^%d+')
        break
      elseif led and not home then
        home, tokens = entry:sub(2), fields[i]:match('^%d+')
        call('HSET', name, fields[i], string.format('%d%s', led + 1, home))
      end
    end
    local recent, earlier = tonumber(entries[1]), tonumber(before[1])
    local pace = math.min(recent or earlier or 0, earlier or math.huge)
    return home, math.min(MAX_WAIT_MS, math.floor(tokens * pace / 2))
  end

  -- Nil for a worker that has left, whose leases have lapsed, or whose engine takes no jobs.
  local function free_slots(queue, worker)
    return tonumber(call('ZSCORE', key('free', queue), worker))
  end

  -- A lone worker's jobs need no hints.
  function affinity.is_needed(queue)
    local live = within(memo, 'live_workers')
    live[queue] = live[queue] or count_live_workers(queue)
    return live[queue] > 1
  end

  local function leave_to(worker, job, wait)
    call('HSET', key('homes', job.queue), job.id, string.format('%s %s %d', worker, NOW, wait))
  end

  -- Keep a job that has no home for the worker that is told of it, and answer whether it is kept.
  -- Otherwise the first worker to claim would take a whole burst of conversations, and with them
  -- all their later turns.
  function affinity.reserve(job, worker)
    if may_refuse(worker, job) then return false end
    leave_to(worker.id, job, 0)
    return true
  end

  -- Give a new job its home. If that worker has a free slot, count the slot as taken and answer it.
  function affinity.assign(job)
    local id, wait = find_home(job)
    local free = id and free_slots(job.queue, id)
    if not free then return end
    local home = hash(key('worker', id), {'offer', 'low_slots'})
    if may_refuse(home, job) or not meets(parse_offer(home.offer), job) then return end
    if free > 0 then call('ZINCRBY', key('free', job.queue), -1, id) end
    leave_to(id, job, wait)
    job.seeks_home = false
    return free > 0 and id
  end

  -- Answers how many more milliseconds a job is left to its home, or nil if that worker has gone.
  local function time_left(queue, entry)
    local id, since, wait = entry:match('^(%S+) (%d+) (%d+)$')
    local known, waited = within(memo, 'homes'), math.abs(now - since)
    known[id] = known[id] or {is_there = free_slots(queue, id)}
    local home, left = known[id], wait - waited
    if not home.is_there then return end
    if waited >= DELIVERY_MS then return left end
    home.room = home.room or call('HGET', key('worker', id), 'slots') - call('HLEN', key('running', id))
    return home.room > 0 and math.max(left, DELIVERY_MS - waited) or left
  end

  local function may_pass(lane, id, due)
    local scores = call('ZMSCORE', lane, id, due)
    return scores[1] - scores[2] <= MAX_PASSES
  end

  -- Answers the job that a worker takes from a lane, and whether that worker is its home.
  -- It is the first job that is the worker's own or has no home. If there is none, or it is too far
  -- back, it is the first job whose wait for another home is over. `only_own` rules out all others.
  -- Sets `memo.next_look` to the milliseconds until the first job that was skipped may be taken.
  function affinity.choose(queue, lane, worker, only_own)
    local homes, own, skipped = key('homes', queue), worker .. ' ', within(memo, 'skipped')
    if only_own and call('EXISTS', homes) == 0 then return end
    local start, size, last, due = skipped[lane] or 0, FIRST_PAGE, MAX_SEEN, nil
    while start <= last do
      local ids = call('ZRANGE', lane, start, start + size - 1)
      local entries = ids[1] and call('HMGET', homes, unpack(ids))
      for i, id in ipairs(ids) do
        local entry = entries[i]
        local is_own = entry and entry:find(own, 1, true) == 1
        if is_own or not (entry or only_own) then
          if not due or may_pass(lane, id, due) then return id, is_own end
          return due
        elseif not due then
          local left = only_own and math.huge or time_left(queue, entry)
          if not left then return id end
          if left <= 0 then due, last = id, start + i + MAX_PASSES - 1 else skipped[lane] = start + i end
          if left > 0 and left < (memo.next_look or math.huge) then memo.next_look = left end
        end
      end
      if #ids < size then return due end
      start, size = start + size, PAGE
    end
    return due or (not only_own and call('ZRANGE', lane, 0, 0)[1])
  end
end
