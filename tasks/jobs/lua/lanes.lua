-- Shared: the jobs that wait in a queue. A lane is one key's jobs of one priority.
--
-- `waiting:QUEUE` has them all, by priority and age. Each offer has the jobs that it meets again,
-- in `lane:QUEUE:OFFER:LANE`, so a claim never passes over one. Suspects wait in `suspected:QUEUE`
-- instead, and take turns. `lanes:QUEUE` says since when each lane has waited for a slot.

local LOW = 2
-- A waiting job's score is its priority times this, plus its place in the order of submits.
local BAND = 1e13
-- After so many crashes in a row a job is a suspect, and runs apart from others.
local CRASHES_OF_A_SUSPECT = 2

local function lane_of(job)
  return job.priority .. '-' .. job.owner
end

local function priority_of(lane)
  return tonumber(lane:sub(1, 1))
end

local function is_suspect(job)
  return tonumber(job.crashes) >= CRASHES_OF_A_SUSPECT
end

-- A worker with `--low-slots` may have no room for a low job, though it has a free slot.
local function may_refuse(worker, job)
  return worker.low_slots and tonumber(job.priority) == LOW
end

local function score_of(job)
  return string.format('%d', job.priority * BAND + job.order)
end

-- Count more or fewer jobs of a lane, in `lane_sizes` if they wait or in `lane_slots` if they run.
local function tally(queue, lane, which, change)
  local changes = within(within(within(memo, 'tallies'), queue), lane)
  changes[which] = (changes[which] or 0) + change
end

local function write_tally(name, lane, change)
  local count = call('HINCRBY', name, lane, change)
  if count <= 0 then call('HDEL', name, lane) end
  return count
end

local function write_tallies()
  for queue, lanes in pairs(memo.tallies or {}) do
    local since = key('lanes', queue)
    for lane, changes in pairs(lanes) do
      if changes.lane_sizes then
        if write_tally(key('lane_sizes', queue), lane, changes.lane_sizes) > 0
        then call('ZADD', since, 'NX', NOW, lane)
        else call('ZREM', since, lane) end
      end
      if changes.lane_slots then
        write_tally(key('lane_slots', queue), lane, changes.lane_slots)
        -- It has just had a slot, so it goes behind a lane that came in this very millisecond too.
        call('ZADD', since, 'XX', NOW .. '.5', lane)
      end
    end
  end
  memo.tallies = nil
end
table.insert(at_end, write_tallies)

local function add_waiting(job)
  local queue, lane, score = job.queue, lane_of(job), score_of(job)
  call('ZADD', key('waiting', queue), score, job.id)
  table.insert(within(within(memo, 'arrived'), queue), job)
  if is_suspect(job) then return call('ZADD', key('suspected', queue), NOW, job.id) end
  for _, offer in ipairs(known_offers(queue)) do
    if meets(offer, job) then call('ZADD', key('lane', queue, offer.text, lane), score, job.id) end
  end
  tally(queue, lane, 'lane_sizes', 1)
end

local function remove_waiting(job)
  local queue, lane = job.queue, lane_of(job)
  if call('ZREM', key('waiting', queue), job.id) == 0 then return end
  call('HDEL', key('homes', queue), job.id)
  if is_suspect(job) then return call('ZREM', key('suspected', queue), job.id) end
  for _, offer in ipairs(known_offers(queue)) do
    call('ZREM', key('lane', queue, offer.text, lane), job.id)
  end
  tally(queue, lane, 'lane_sizes', -1)
end

-- The lanes that wait or hold slots: each has its `size`, its `slots` and `since` when it waits.
-- Answers them as a list, those that have waited longest first, and by name.
local function read_lanes(queue)
  write_tallies()
  local lanes, named = {}, {}
  local function fill(field, found)
    for i = 1, #found, 2 do
      local name = found[i]
      if not named[name] then
        named[name] = {name = name, priority = priority_of(name), size = 0, slots = 0}
        lanes[#lanes + 1] = named[name]
      end
      named[name][field] = tonumber(found[i + 1])
    end
  end
  fill('since', call('ZRANGE', key('lanes', queue), 0, -1, 'WITHSCORES'))
  fill('size', call('HGETALL', key('lane_sizes', queue)))
  fill('slots', call('HGETALL', key('lane_slots', queue)))
  return lanes, named
end

-- A waiting job's place, if slots came free one by one and no running job ended.
local function position_of(job)
  if job.status ~= 'queued' then return 0 end
  local queue, known = job.queue, within(memo, 'lanes')
  known[queue] = known[queue] or {read_lanes(queue)}
  local lanes, own = known[queue][1], known[queue][2][lane_of(job)]
  local offer = #lanes > 1 and first_to_meet(known_offers(queue), job)
  local rank = offer and call('ZRANK', key('lane', queue, offer.text, lane_of(job)), job.id)
  if not rank then return (call('ZRANK', key('waiting', queue), job.id) or 0) + 1 end
  local place, is_older = rank + 1, true
  for _, lane in ipairs(lanes) do
    if lane == own then
      is_older = false
    elseif lane.priority < own.priority then
      place = place + lane.size
    elseif lane.priority == own.priority then
      -- A lane that has caught up with another has just had a slot, so it loses the tie.
      local wins_ties = lane.slots > own.slots or (lane.slots == own.slots and is_older)
      local ahead = own.slots + rank - lane.slots + (wins_ties and 1 or 0)
      place = place + math.max(0, math.min(lane.size, ahead))
    end
  end
  return place
end
