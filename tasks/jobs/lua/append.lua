-- Log and publish jobs' new tokens; running -> completed | failed with a job's last one.
-- A job that has filled its worker's context goes back to the queue if another has a longer one.
-- Answers, for each job, how many tokens its log has, or -1 when the attempt is over; the places,
-- from 0, of the jobs that somebody reads; and whether an entry may hold several tokens.
even_when_full()
local JOB, LOG, TEXT, EVENTS = key('job', ''), key('log', ''), key('text', ''), key('events', '')
local call, unpack, floor, NOW = redis.call, unpack, math.floor, string.format('%.0f', now)
local any_overdue = call('ZCOUNT', key('deadlines'), '-inf', NOW) > 0
-- Until the store is upgraded, a process may be running that knows only one token an entry.
local may_pack = tonumber(call('HGET', key('store'), 'format')) == FORMAT
local answers, read, gaps, served, made, model, queue = {}, {}, {}, {}, 0, nil, nil

-- Take over the prompt's logprobs from stage.lua. Answers false if Redis has lost some of them.
local function take_staged(id, bytes)
  if bytes == '0' then return true end
  if call('STRLEN', key('scores', id)) ~= tonumber(bytes) then return false end
  if may_pack then
    call('PERSIST', key('scores', id))
  else
    -- Format 1 has them in the job's hash.
    call('HSET', JOB .. id, 'prompt_logprobs', call('GET', key('scores', id)))
    call('DEL', key('scores', id))
  end
  return true
end

local function first_token(id, cached)
  local known = hash(JOB .. id, {'created', 'prompt_tokens'})
  call('HSET', JOB .. id, 'cached', cached, 'first_token_at', NOW)
  observe('first_token', model, now - known.created, 1)
  count('prompt_tokens', model, tonumber(known.prompt_tokens))
  count('cached_tokens', model, tonumber(cached))
end

local function outgrow(job)
  if not any_meets(known_offers(job.card), job) then return finish(job, 'completed', 'length') end
  call('SADD', key('outgrown'), job.id)
  requeue(job, 'outgrown', false)
end

-- Answers how many listen.
local function log_entry(id, number, stored, text)
  call('XADD', LOG .. id, '0-' .. number, 'e', stored)
  if text ~= '' then call('APPEND', TEXT .. id, text) end
  return call('PUBLISH', EVENTS .. id, number .. ' ' .. stored)
end

local function count_tokens(name, tokens, lane, token_at, readers)
  if readers > 0 then read[#read + 1] = #answers end
  if not model then model, queue = unpack(call('HMGET', name, 'model', 'card')) end
  made, served[lane] = made + tokens, (served[lane] or 0) + tokens
  if not token_at then return end
  local gap = floor((now - token_at) / tokens)
  gaps[gap] = (gaps[gap] or 0) + tokens
end

local function times_out(id)
  if not is_overdue({deadline = call('HGET', JOB .. id, 'deadline')}) then return false end
  time_out(fetch(id))
  return true
end

-- A job with no max_tokens is charged as it grows. It ends when its key has no more room.
local function fills_quota(id, tokens, reserved)
  local TOKENS_AHEAD = 64
  if not reserved or tokens <= tonumber(reserved) then return false end
  local job = fetch(id)
  local bytes = (tokens + TOKENS_AHEAD - reserved) * job.token_bytes
  if beyond_quota(job.owner, bytes) then
    finish(job, 'completed', 'length')
    return true
  end
  charge_storage(job.owner, JOB .. id, bytes)
  call('HSET', JOB .. id, 'reserved', tokens + TOKENS_AHEAD)
  return false
end

-- One entry in the middle of an attempt, as nearly all are. Each field and number costs here.
local function append_plain(id, lease, after, number, stored, text)
  local name = JOB .. id
  local holder, logged, token_at, lane, reserved = unpack(call('HMGET', name,
    'lease', 'tokens', 'token_at', 'lane', 'reserved'))
  if holder ~= lease then return -1 end
  if logged ~= after then return tonumber(logged) end
  local last = number + 0
  local tokens = last - after
  if tokens > 1 and not may_pack then return tonumber(logged) end
  count_tokens(name, tokens, lane, token_at, log_entry(id, number, stored, text))
  call('HSET', name, 'tokens', number, 'token_at', NOW)
  return (fills_quota(id, last, reserved) or any_overdue and times_out(id)) and -1 or last
end

local function append(id, lease, after)
  local size, each, held = tonumber(take()), tonumber(take()), take()
  local cached, staged, reason, problem = take(), take(), take(), take()
  local base, name = taken, JOB .. id
  taken = base + 2 * size

  local holder, logged, token_at, strikes, lane, resumed, reserved = unpack(call('HMGET', name,
    'lease', 'tokens', 'token_at', 'strikes', 'lane', 'resumed', 'reserved'))
  if holder ~= lease then return -1 end
  logged = tonumber(logged)
  local last = after + size * each

  if last > logged or after > logged then
    -- Redis itself would allow a gap in the ids. An entry cannot be written in part.
    if after > logged or (logged - after) % each ~= 0 or (each > 1 and not may_pack) then
      return logged
    end
    if logged == 0 and not take_staged(id, staged) then return 0 end
    local number, readers
    for entry = (logged - after) / each + 1, size do
      number = string.format('%d', after + entry * each)
      readers = log_entry(id, number, ARGV[base + 2 * entry - 1], ARGV[base + 2 * entry])
    end
    call('HSET', name, 'tokens', number, 'held', held, 'token_at', NOW)
    if strikes ~= '0' then call('HSET', name, 'strikes', 0) end
    if resumed ~= '' then note_resumed(id, resumed) end
    count_tokens(name, last - logged, lane, logged > 0 and token_at, readers)
    if logged == 0 then first_token(id, cached) end
  end

  if reason == 'outgrown' then outgrow(fetch(id))
  elseif reason == 'error' then finish(fetch(id), 'failed', reason, problem)
  elseif reason ~= '' then finish(fetch(id), 'completed', reason)
  elseif not (fills_quota(id, last, reserved) or any_overdue and times_out(id)) then
    return math.max(last, logged)
  end
  return -1
end

while taken < #ARGV do
  local id, lease, after, number, stored, text = unpack(ARGV, taken + 1, taken + 6)
  if number ~= '' then
    taken = taken + 6
    answers[#answers + 1] = append_plain(id, lease, after, number, stored, text)
  else
    taken = taken + 4
    answers[#answers + 1] = append(id, lease, tonumber(after))
  end
end
count('tokens', model, made)
if queue then count_served(queue, served) end
for gap, times in pairs(gaps) do observe('token_gap', model, gap, times) end
return {answers, read, may_pack and 1 or 0}
