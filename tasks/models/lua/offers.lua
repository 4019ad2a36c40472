-- Shared: a queue's workers, and what they offer. A queue holds the jobs of one name and identity.

local FORGET_MS = 10 * 60 * 1000

local function parse_offer(text)
  return {text = text, context = tonumber(text:match('^%d+'))}
end

-- Most jobs need nothing, so an offer's abilities are parsed only once one does.
local function is_able(offer, needs)
  if needs == '' then return true end
  if not offer.able then
    offer.able = {}
    local abilities = offer.text:match('^%d+/[^/]*/([^/]*)')
    for ability in abilities:gmatch('[^,]+') do offer.able[ability] = true end
  end
  for need in needs:gmatch('[^,]+') do
    if not offer.able[need] then return false end
  end
  return true
end

-- A job that is taken over needs room for its logged tokens and one more.
local function context_needed(job)
  if job.kind ~= 'generate' then return tonumber(job.context) end
  return math.max(tonumber(job.context), job.prompt_tokens + job.tokens + 1)
end

local function meets(offer, job)
  return context_needed(job) <= offer.context and is_able(offer, job.needs)
end

local function first_to_meet(offers, job)
  for _, offer in ipairs(offers) do
    if meets(offer, job) then return offer end
  end
end

-- A worker's score is the time until which it counts as live.
local function count_live_workers(queue)
  return call('ZCOUNT', key('workers', queue), NOW, '+inf')
end

-- The distinct offers of the live workers.
local function live_offers(queue)
  local known = within(memo, 'live_offers')
  if not known[queue] then
    local offers, seen = {}, {}
    for _, id in ipairs(call('ZRANGEBYSCORE', key('workers', queue), NOW, '+inf')) do
      local text = call('HGET', key('worker', id), 'offer')
      if text and not seen[text] then offers[#offers + 1], seen[text] = parse_offer(text), true end
    end
    known[queue] = offers
  end
  return known[queue]
end

-- The offers that new jobs may count on: the live ones, and those of workers that may come back.
local function known_offers(queue)
  local known = within(memo, 'known_offers')
  if not known[queue] then
    known[queue] = call('ZRANGE', key('offers', queue), 0, -1)
    for i, text in ipairs(known[queue]) do known[queue][i] = parse_offer(text) end
  end
  return known[queue]
end

local function loading_names()
  local names = {}
  for _, entry in ipairs(call('ZRANGEBYSCORE', key('loading'), NOW, '+inf')) do
    names[entry:match('^%S+ (.*)$')] = true
  end
  return names
end

local function drop_offer(queue, text)
  call('ZREM', key('offers', queue), text)
  call('HDEL', key('indexed', queue), text)
  for _, lane in ipairs(call('HKEYS', key('lane_sizes', queue))) do
    call('UNLINK', key('lane', queue, text, lane))
  end
  memo.known_offers = nil
end

-- A departed worker's offer stands while it may be restarting: until another worker has started
-- in its place, or the others have gone on for ten minutes without it.
local function drop_old_offers(queue)
  local model, live = hash(key('model', queue), {'name', 'joined'}), {}
  local before = tonumber(model.joined) or 0
  local old = call('ZCOUNT', key('offers', queue), '-inf', math.max(before, now - FORGET_MS))
  if old == 0 or loading_names()[model.name] then return end
  for _, offer in ipairs(live_offers(queue)) do
    live[offer.text], before = true, math.max(before, now - FORGET_MS)
  end
  for _, text in ipairs(call('ZRANGEBYSCORE', key('offers', queue), '-inf', before - 1)) do
    if not live[text] then drop_offer(queue, text) end
  end
end

local function forget_worker(queue, id)
  call('ZREM', key('workers', queue), id)
  call('ZREM', key('free', queue), id)
  call('DEL', key('worker', id), key('queue', id))
end

-- Answers the name of the queue's model, unless that is gone.
local function is_served(queue)
  local model = hash(key('model', queue), {'name', 'removed'})
  return not model.removed and model.name
end
