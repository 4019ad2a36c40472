-- A worker's heartbeat: it is alive, and it keeps all its leases.
-- Answers whether its model is stored, whether its presence is, how many leases it has, the
-- pause until its next beat, and whether a claim might give it a job.
local MAX_UNREAD_MESSAGES = 100
local queue, worker, offer, slots, room = take(), take(), take(), take(), take()
local report, low_slots = take(), take()
local has_model = is_served(queue)
call('ZADD', LEASES, now + LEASE_MS, worker)
-- Far more often than a lease needs, because a beat is also when a job makes way for another. Many
-- workers beat less often each, but a cancel still reaches them within a second.
local slowest = math.min(700, math.floor(LEASE_MS / 7))
local pause = math.max(200, math.min(7 * call('ZCARD', LEASES), slowest))
if slots == '0' then
  -- Its engine takes no jobs. It counts as missing, but keeps its leases.
  call('ZADD', key('workers', queue), 'XX', 'LT', now - 1, worker)
  call('ZREM', key('free', queue), worker)
elseif has_model then
  call('HSET', key('worker', worker), 'queue', queue, 'offer', offer, 'slots', slots,
    'report', report, 'seen', NOW, 'next_beat', now + pause)
  if low_slots ~= '' then call('HSET', key('worker', worker), 'low_slots', low_slots) end
  call('ZADD', key('workers', queue), now + LEASE_MS, worker)
  call('ZADD', key('free', queue), room, worker)
  call('HSET', key('model', queue), 'seen', NOW)
  call('ZADD', key('offers', queue), NOW, offer)
  call('LTRIM', key('queue', worker), 0, MAX_UNREAD_MESSAGES - 1)
end

local may_claim = slots ~= '0' and call('EXISTS', key('waiting', queue)) == 1
if may_claim and room == '0' then may_claim = #read_lanes(queue) > 1 end
return {has_model and 1 or 0, note_presence(worker), call('HLEN', key('running', worker)), pause,
  may_claim and 1 or 0}
