-- Take deliveries that are due, from each receiver in turn. One whose try is never reported comes
-- due again.
local AT_A_TIME = 500
local most, try_ms, room, deliveries = tonumber(take()), tonumber(take()), tonumber(take()), {}
local receivers = key('delivery_receivers')

for _, id in ipairs(call('ZRANGEBYSCORE', key('deliveries'), '-inf', now, 'LIMIT', 0,
    AT_A_TIME)) do
  local found = hash(key('delivery', id), {'webhook', 'owner'})
  call('ZREM', key('deliveries'), id)
  if found.webhook then
    local host = (found.webhook:match('://([^/?#"]*)') or ''):reverse():match('^[^@]*'):reverse()
    local receiver = (found.owner or '') .. ' ' .. host:lower()
    call('ZADD', key('deliveries_due', receiver), 'NX', now, id)
    call('ZADD', receivers, 'NX', now, receiver)
  end
end

-- The more tries a key and its receiver have under way, the more room they must leave. So one key
-- gets half of a sender's room at most, and one receiver a third.
local function has_share(receiver)
  local under_way = 0
  for _, tries in ipairs(tries_of(receiver)) do
    call('ZREMRANGEBYSCORE', tries, '-inf', now)
    under_way = under_way + call('ZCARD', tries)
  end
  return under_way < room - #deliveries
end

local function start_try(receiver, id)
  local name = key('delivery', id)
  local found = hash(name, {'webhook', 'status', 'reason', 'metadata', 'created'})
  if not found.webhook then return end
  call('HSET', name, 'receiver', receiver)
  call('ZADD', key('deliveries'), now + try_ms, id)
  for _, tries in ipairs(tries_of(receiver)) do
    call('ZADD', tries, now + try_ms, id)
    call('PEXPIREAT', tries, now + try_ms)
  end
  deliveries[#deliveries + 1] = {id, call('HINCRBY', name, 'tries', 1), found.webhook,
    found.status, found.reason, found.metadata, found.created}
end

local turns, place = call('ZRANGE', receivers, 0, AT_A_TIME - 1), 1
while turns[place] and #deliveries < most and place <= AT_A_TIME do
  local receiver = turns[place]
  local due = key('deliveries_due', receiver)
  call('ZADD', receivers, 'XX', now + 1, receiver)
  if has_share(receiver) then
    local id = call('ZPOPMIN', due)[1]
    if id then start_try(receiver, id) end
    if call('EXISTS', due) == 1 then turns[#turns + 1] = receiver
    else call('ZREM', receivers, receiver) end
  end
  place = place + 1
end
return deliveries
