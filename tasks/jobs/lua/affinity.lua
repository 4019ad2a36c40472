-- Shared: which worker has a job's prefix cached. That is its home, and no more than a hint.
--
-- `prefixes:QUEUE` names the worker that last ended a job with each prefix, after a digit that
-- counts the jobs that the prefix has led there. A conversation's next turn has a longer one. So a
-- prefix that has led COMMON jobs is one that they branch from, as a system prompt, and leads no more.
-- A job's `home` is a worker, and the time until which the job waits for a slot there.

local affinity = {}
do
  local JOB, COMMON = key('job', ''), 8
  -- The table is set aside when it is full or half as old as this, in place of the one before.
  local MAX_PREFIXES, KEPT_MS = 50000, 3600 * 1000
  -- The fastest that any of the queue's workers has computed a prompt is a field of it too.
  local PACE, MIN_TIMED_TOKENS = 'ms_per_token', 32
  -- A home that has a free slot gets this long to hear of the job: a heartbeat and a little.
  local DELIVERY_MS, MAX_WAIT_MS = 250, 10000
  -- A claim reads at most MAX_SEEN of a lane's jobs, PAGE at a time.
  local MAX_PASSES, MAX_SEEN, PAGE = 32, 64, 8

  local function fields_of(job)
    local fields = {PACE}
    for prefix in job.prefixes:gmatch('%S+') do fields[#fields + 1] = prefix end
    return fields
  end

  local function renew(queue)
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

  -- A job ends. Note that its worker has its prefixes.
  function affinity.note(job)
    call('HDEL', JOB .. job.id, 'prefixes', 'home')
    if job.status ~= 'running' or job.tokens == job.tokens_before then return end
    renew(job.queue)
    local name, fields = key('prefixes', job.queue), fields_of(job)
    local entries, pace, changes = call('HMGET', name, unpack(fields)), pace_of(job), {}
    if pace and pace < (tonumber(entries[1]) or math.huge) then changes = {PACE, pace} end
    for i = 2, #fields do
      local entry = (entries[i] or '0'):sub(1, 1) .. job.worker
      if entry ~= entries[i] then changes[#changes + 1], changes[#changes + 2] = fields[i], entry end
    end
    if changes[1] then call('HSET', name, unpack(changes)) end
  end

  -- The holder of a job's longest known prefix, and how long the job may wait for it: half of what
  -- another would take to compute the part that is not common.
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
    local pace = tonumber(entries[1]) or tonumber(before[1]) or 0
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
    call('HSET', JOB .. job.id, 'home', string.format('%s %d', worker, now + wait))
  end

  -- A job that has no home is kept for the worker that is told of it. Otherwise the first to look
  -- would take a whole burst of conversations, and with them all their later turns.
  -- Answers whether it is kept.
  function affinity.reserve(job, worker)
    if may_refuse(worker, job) then return false end
    leave_to(worker.id, job, 0)
    return true
  end

  -- Give a new job its home. Answers that worker if it has a slot for the job, which is now taken.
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

  local function has_room(worker)
    local known = within(memo, 'has_room')
    if known[worker] == nil then
      local slots = tonumber(call('HGET', key('worker', worker), 'slots')) or 0
      known[worker] = call('HLEN', key('running', worker)) < slots
    end
    return known[worker]
  end

  -- For how much longer other workers leave a job to its home, if they do.
  local function time_left(home, ends, created)
    local left, to_hear = ends - now, created + DELIVERY_MS - now
    if to_hear > 0 and to_hear > left and has_room(home) then left = to_hear end
    -- A clock that was set back must not make a wait longer.
    return left > 0 and left <= MAX_WAIT_MS and left
  end

  -- The job that a worker takes from a lane: the first that is its own or has no home. Failing
  -- that, or if MAX_PASSES later jobs would pass it, the first whose wait is over.
  -- With `only_own`, none but its own. Also answers whether the job is its own.
  -- `memo.next_look` is when the first of the waits that it has met will end.
  function affinity.choose(queue, lane, worker, only_own)
    local oldest, due, last_order
    for start = 0, MAX_SEEN - 1, PAGE do
      local ids = call('ZRANGE', lane, start, start + PAGE - 1)
      for _, id in ipairs(ids) do
        local field, order, created = unpack(call('HMGET', JOB .. id, 'home', 'order', 'created'))
        local home, ends = (field or ''):match('^(%S+) (%d+)$')
        if due and (tonumber(order) or 0) > last_order then return due end
        if home == worker then return id, true end
        if not (only_own or (home and due)) then
          if not (home and free_slots(queue, home)) then return id end
          local left = time_left(home, ends, created)
          if left then
            oldest, memo.next_look = oldest or id, math.min(memo.next_look or left, left)
          else
            due, last_order = id, order + MAX_PASSES
          end
        end
      end
      if #ids < PAGE then return due end
    end
    return due or oldest
  end
end
