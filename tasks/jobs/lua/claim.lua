-- queued -> running, for up to `most` of the jobs that this worker's offer meets.
--
-- The rule for sharing: of the most urgent lanes, the one that holds fewest slots goes next, and of
-- those the one that has waited longest. A key that more urgent jobs keep out is lent their priority
-- after a while. Where no slot is free, the lane that is furthest above its share gives one back.
--
-- Within a lane, affinity.lua chooses. The jobs whose home this worker is do not count among `most`.
--
-- Answers the jobs, the leases that made way for them, whether to ask again at once, and in how
-- many milliseconds a job that is left to another worker may be taken, or 0.

-- How long more urgent jobs of other keys may keep a key from every slot, by its priority.
local PATIENCE_MS, LENT_MS = {10000, 60000}, 10000
local MAX_BYTES, MAX_INDEXED, MAX_SUSPECTS_SEEN = 2^20, 500, 32

local queue, worker, offer, lease = take(), take(), parse_offer(take()), take()
-- `room` are its free slots, and `low_room` how many of them low jobs may take.
local room, most, low_room = tonumber(take()), tonumber(take()), tonumber(take())
local has_uncleared, may_preempt = take() == '1', take() == '1'
local RUNNING = key('running', worker)
local started, made_way, bytes = {}, {}, 0

local FIELDS = {'status', 'queue', 'model', 'owner', 'priority', 'created', 'started', 'deadline',
  'attempts', 'history', 'crashes', 'tokens', 'spec'}

-- List the jobs that wait under an offer that is new, some at a time. Answers whether that is done.
local function is_indexed()
  local after = call('HGET', key('indexed', queue), offer.text)
  if after == '+inf' then return true end
  call('ZADD', key('offers', queue), 'NX', NOW, offer.text)
  local found = call('ZRANGEBYSCORE', key('waiting', queue), '(' .. (after or '-1'), '+inf',
    'WITHSCORES', 'LIMIT', 0, MAX_INDEXED)
  for i = 1, #found, 2 do
    local job = fetch(found[i], PLACE)
    if job and meets(offer, job) and not is_suspect(job) then
      call('ZADD', key('lane', queue, offer.text, lane_of(job)), found[i + 1], job.id)
    end
  end
  local is_done = #found < 2 * MAX_INDEXED
  call('HSET', key('indexed', queue), offer.text, is_done and '+inf' or found[#found])
  return is_done
end

local function start(job)
  local ATTEMPTS_LISTED = 100
  local own, attempt, history = lease .. #started, job.attempts + 1, job.history
  if attempt > ATTEMPTS_LISTED then history = history:match('\n(.*)') end
  remove_waiting(job)
  move(job, 'running', 'lease', own, 'worker', worker, 'attempts', string.format('%d', attempt),
    'started', job.started or NOW, 'attempt_at', NOW, 'tokens_before', job.tokens,
    'turn_at', '', 'history', history .. worker .. ' ' .. NOW .. ' ' .. job.tokens)
  if not job.started then observe('queue_wait', job.model, now - job.created, 1) end
  call('HSET', RUNNING, own, job.id .. ' ' .. lane_of(job))
  tally(queue, lane_of(job), 'lane_slots', 1)
  announce(job.id)
  started[#started + 1] = {job.id, own, attempt, job.priority, job.tokens, job.crashes, job.spec}
  bytes = bytes + #job.spec
end

-- A waiting job that may start. One that is overdue is ended instead.
local function startable(id)
  local job = fetch(id, FIELDS)
  if job and is_overdue(job) then return time_out(fetch(id)) end
  return job and job.status == 'queued' and job or nil
end

local function make_wait(job)
  made_way[#made_way + 1] = job.lease
  requeue(job, 'preempted')
end

-- Send some of this worker's jobs back to the queue. Answers whether none is left.
local function has_emptied()
  local held = call('HGETALL', RUNNING)
  for i = 1, math.min(#held, 2 * MAX_JOBS_PER_CALL), 2 do
    local job = running_job(worker, held[i], held[i + 1])
    if job then make_wait(job) end
  end
  return #held <= 2 * MAX_JOBS_PER_CALL
end

-- A suspect goes first, but only once every other job aboard is cleared. For the attempt that can
-- fail it, they all leave. Answers whether one waits.
local function serve_suspect()
  for _, id in ipairs(call('ZRANGE', key('suspected', queue), 0, MAX_SUSPECTS_SEEN - 1)) do
    local place = fetch(id, PLACE)
    if not place then call('ZREM', key('suspected', queue), id) end
    if place and meets(offer, place) and (low_room > 0 or tonumber(place.priority) < LOW) then
      local job = not has_uncleared and startable(id)
      if job and (job.crashes + 1 < MAX_CRASHES or has_emptied()) then start(job) end
      return true
    end
  end
end

local lanes, named, most_urgent = nil, nil, LOW

local function is_lent(lane)
  return math.abs(now - (tonumber(call('GET', key('lent', queue, lane.name))) or 0)) < LENT_MS
end

local function is_kept_out(lane)
  if lane.priority == most_urgent then return false end
  if lane.slots == 0 and is_lent(lane) then return true end
  if lane.since > now + 1 then call('ZADD', key('lanes', queue), NOW, lane.name) end
  if now - lane.since < PATIENCE_MS[lane.priority] then return false end
  for priority = 0, LOW do
    local own = named[priority .. lane.name:sub(2)]
    if own and (own.slots > 0 or (priority < lane.priority and own.size > 0)) then return false end
  end
  return true
end

local function urgency_of(lane)
  return lane.is_kept_out and most_urgent or lane.priority
end

-- The lane whose turn it is, among those that this worker can serve, and the id of its next job.
local function next_lane(takes_low, only_own)
  while true do
    local best
    for _, lane in ipairs(lanes) do
      if lane.since and not lane.is_spent and (takes_low or lane.priority < LOW) then
        local ahead = best and urgency_of(best) - urgency_of(lane)
        if not best or ahead > 0 or (ahead == 0 and lane.slots < best.slots) then best = lane end
      end
    end
    if not best then return end
    if best.size > 0 then
      local id, is_own = affinity.choose(queue, key('lane', queue, offer.text, best.name), worker, only_own)
      if id then return best, id, is_own end
    end
    best.is_spent = true
  end
end

-- Answers whether the job has started.
local function serve(lane, id)
  local job = startable(id)
  if not job then
    call('ZREM', key('lane', queue, offer.text, lane.name), id)
    return false
  end
  start(job)
  if lane.is_kept_out and not is_lent(lane) then
    call('SET', key('lent', queue, lane.name), NOW, 'PX', LENT_MS)
  end
  lane.size, lane.slots, lane.is_kept_out = lane.size - 1, lane.slots + 1, false
  if lane.priority == LOW then low_room = low_room - 1 end
  return true
end

local function has_room_elsewhere(job)
  for _, other in ipairs(workers_with_room(queue, 8)) do
    if other.id ~= worker and not may_refuse(other, job) and meets(other.offer, job) then return true end
  end
end

-- The ids of this worker's jobs in a lane, the youngest last.
local function running_in(lane)
  if not memo.running then
    memo.running = {}
    for _, entry in ipairs(call('HVALS', RUNNING)) do
      local id, name = entry:match('^(%S+) (.*)$')
      table.insert(within(memo.running, name), id)
    end
    for _, ids in pairs(memo.running) do table.sort(ids) end
  end
  return memo.running[lane.name] or {}
end

-- Whether a lane has had no slot since it began to wait. `write_tallies` marks those that have.
local function is_newcomer(lane)
  return lane.since and lane.since % 1 == 0
end

-- A turn begins with the attempt's first token, and lasts a second. Against a lane that is no
-- newcomer, it lasts ten times what it took to take the job up again, so that little work is wasted.
local function has_had_turn(job, asker)
  local MIN_TURN_MS, MAX_TURN_MS, TURN_PER_DELAY = 1000, 300000, 10
  if not tonumber(job.turn_at) then return false end
  local delay = (is_newcomer(asker) or job.attempts == '1') and 0 or job.turn_at - job.attempt_at
  return math.abs(now - job.turn_at) >= math.max(MIN_TURN_MS, math.min(MAX_TURN_MS, TURN_PER_DELAY * delay))
end

-- The youngest job here that a lane owes to `asker`. Where they differ by only one slot, they take
-- turns: the asker must hold none, and the job must have had its turn.
local function owed_job(giver, asker)
  local lead = giver.priority - urgency_of(asker)
  local is_owed = lead > 0 or (lead == 0 and giver.slots > asker.slots + 1)
  if not is_owed and (lead < 0 or asker.slots > 0 or giver == asker) then return end
  if giver.slots == 1 and is_lent(giver) then return end
  local ids = running_in(giver)
  for place = #ids, 1, -1 do
    local times = hash(JOB .. ids[place], {'attempts', 'attempt_at', 'turn_at'})
    if is_owed or has_had_turn(times, asker) then
      return fetch(table.remove(ids, place))
    end
  end
end

-- Have one of this worker's jobs give its slot to `asker`. Answers whether one did.
local function make_way(asker)
  local givers = {}
  for _, lane in ipairs(lanes) do
    local frees_room = asker.priority < LOW or low_room > 0 or lane.priority == LOW
    if lane.slots > 0 and frees_room then givers[#givers + 1] = lane end
  end
  table.sort(givers, function(a, b)
    return a.priority > b.priority or (a.priority == b.priority and a.slots > b.slots)
  end)
  for _, giver in ipairs(givers) do
    local job = owed_job(giver, asker)
    if job then
      make_wait(job)
      giver.slots, giver.is_spent = giver.slots - 1, true
      if giver.priority == LOW then low_room = low_room + 1 end
      return true
    end
  end
end

local function fill_free_slots()
  local passed = 0
  while #started < room do
    local lane, id, is_own = next_lane(low_room > 0, most <= 0)
    if not lane then return false end
    if not serve(lane, id) then passed = passed + 1
    elseif not is_own then most = most - 1 end
    if bytes > MAX_BYTES or passed == MAX_JOBS_PER_CALL then return true end
  end
end

local function take_back_slots()
  while #made_way < MAX_JOBS_PER_CALL and bytes <= MAX_BYTES do
    local lane, id = next_lane(true)
    local job = lane and fetch(id, PLACE)
    local can_start_here = #started < room + #made_way and (low_room > 0 or lane and lane.priority < LOW)
    if not job or can_start_here or has_room_elsewhere(job) then return false end
    if make_way(lane) then
      serve(lane, id)
    elseif is_newcomer(lane) then
      return false
    else
      for _, each in ipairs(lanes) do each.is_spent = each.is_spent or not is_newcomer(each) end
    end
  end
  return true
end

local again, is_held_up = not is_indexed(), false
if not again then
  is_held_up = room > 0 and serve_suspect()
  again = #made_way > 0 and #started == 0
end
if not (again or is_held_up) then
  lanes, named = read_lanes(queue)
  for _, lane in ipairs(lanes) do most_urgent = math.min(most_urgent, lane.priority) end
  for _, lane in ipairs(lanes) do lane.is_kept_out = lane.since and is_kept_out(lane) end
  again = fill_free_slots() or (may_preempt and #lanes > 1 and take_back_slots())
end
if #started > 0 then call('ZADD', LEASES, now + LEASE_MS, worker) end
call('ZADD', key('free', queue), 'XX', is_held_up and 0 or room - #started + #made_way, worker)
return {started, made_way, again and 1 or 0, memo.next_look or 0}
