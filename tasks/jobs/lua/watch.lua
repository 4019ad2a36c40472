-- Begin a round of the reaper, unless one has just begun: note outages and closed connections.
-- Answers how many workers may take the caller's place (none if this round is the caller's, so that
-- rounds go on when the others have died), whether Redis was away, the steps that are due, and
-- the milliseconds until the next round that would find a lapsed lease.
local ROUND_MS, CHORES_MS = 100, 900
-- Longer than the pause between two rounds, and shorter than a lease where that can be.
local GAP_MS = math.min(3000, math.max(1500, 0.6 * LEASE_MS))
-- The time for a beat to show that a worker has only lost a connection: from when that is noticed,
-- and from when its next beat is due.
local GRACE_MS, LATE_MS = 600, 400
-- These sorted sets have deadlines as their scores.
local WAITS = {'leaseholders', 'feeding', 'deliveries', 'deadlines', 'loading', 'troubles', 'apis'}

local store = hash(key('store'), {'watched_at', 'reaped_at'})
local since = now - (tonumber(store.watched_at) or 0)
if since >= 0 and since < ROUND_MS then return {call('ZCARD', LEASES), 0, {}, LEASE_MS} end
call('HSET', key('store'), 'watched_at', now)

-- The channels of some of these workers, each followed by its number of subscribers.
local CHANNELS_PER_CALL = 100
local function count_from(present, first)
  local channels, prefix = {}, key('present', '')
  for i = first, math.min(#present, first + 2 * CHANNELS_PER_CALL - 1), 2 do
    channels[#channels + 1] = prefix .. present[i]
  end
  return redis.pcall('PUBSUB', 'NUMSUB', unpack(channels))
end

-- Cut short the leases of the workers whose subscriptions have closed. A restart or a failover
-- closes them all, so it takes a witness: a worker or an API process whose own was open in the last
-- round and still is.
local function notice_closed()
  local present, closed, has_witness = call('HGETALL', key('present')), {}, false
  local subscribers, before
  for i = 1, #present, 2 do
    if i % (2 * CHANNELS_PER_CALL) == 1 then subscribers, before = count_from(present, i), i - 1 end
    local worker, is_new = present[i], present[i + 1] == 'new'
    if subscribers[i + 1 - before] == 0 then
      call('HDEL', key('present'), worker)
      closed[#closed + 1] = worker
    elseif is_new then
      call('HSET', key('present'), worker, 'seen')
    else
      has_witness = true
    end
  end
  if #closed > 0 and not has_witness then call('HSET', key('store'), 'back_at', NOW) end
  for _, worker in ipairs(has_witness and closed or {}) do
    local due = call('HGET', key('worker', worker), 'next_beat') or now + GRACE_MS
    call('ZADD', LEASES, 'XX', 'LT', math.max(now + GRACE_MS, due + LATE_MS), worker)
  end
end

-- Nobody reaped for a while, so nobody could renew either: Redis was away, or its clock jumped.
local was_away = since < 0 or since > GAP_MS
if was_away and store.watched_at then call('HSET', key('store'), 'back_at', NOW) end
-- A clock that was set back would make every wait longer by as much.
for _, name in ipairs(since < 0 and WAITS or {}) do
  local waits = call('ZRANGEBYSCORE', key(name), now + LEASE_MS, '+inf', 'WITHSCORES')
  for i = 1, #waits, 2 do
    call('ZADD', key(name), math.max(waits[i + 1] + since, now + LEASE_MS), waits[i])
  end
end
for _, worker in ipairs(was_away and call('ZRANGE', LEASES, 0, -1) or {}) do
  call('ZADD', LEASES, 'GT', now + LEASE_MS, worker)
end
notice_closed()

local due = {}
local chores_are_due = was_away or math.abs(now - (tonumber(store.reaped_at) or 0)) >= CHORES_MS
if chores_are_due then
  call('HSET', key('store'), 'reaped_at', now)
  due[#due + 1] = 'expire'
end
local lapses_in = (call('ZRANGE', LEASES, 0, 0, 'WITHSCORES')[2] or now + LEASE_MS) - now
if lapses_in <= 0 then due[#due + 1] = 'lapse' end
if chores_are_due then due[#due + 1] = 'reap' end
return {0, was_away and 1 or 0, due, math.max(ROUND_MS, lapses_in) + 1}
