-- Log and publish jobs' new tokens; running -> completed | failed with a job's last one.
-- A job that has filled its worker's context goes back to the queue if another has a longer one.
-- Answers, for each job, how many tokens its log has, or -1 when the attempt is over; and the
-- places, from 0, of the jobs that somebody reads.
local any_overdue = call('ZCOUNT', key('deadlines'), '-inf', NOW) > 0
local answers, read, gaps, made, model = {}, {}, {}, 0, nil

local function log_entry(id, number, stored, text, tokens, token_at)
  call('XADD', LOG .. id, '0-' .. number, 'e', stored)
  if text ~= '' then call('APPEND', TEXT .. id, text) end
  if call('PUBLISH', EVENTS .. id, number .. ' ' .. stored) > 0 then read[#read + 1] = #answers end
  made = made + tokens
  if token_at then
    local gap = math.floor((now - token_at) / tokens)
    gaps[gap] = (gaps[gap] or 0) + tokens
  end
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

-- A job with no max_tokens reserves more of its key's budget as it grows. If there is too little, it
-- ends before the entry, which nobody has seen.
local function exceeds_budget(id, tokens, budgeted)
  local TOKENS_AHEAD = 64
  if not budgeted or tokens <= tonumber(budgeted) then return false end
  local owner = call('HGET', JOB .. id, 'owner')
  local spare = tokens_left(owner) - (tokens - budgeted)
  if spare < 0 then
    finish(fetch(id), 'completed', 'length', nil, 'cut_at', tokens)
    return true
  end
  local more = tokens - budgeted + math.min(spare, TOKENS_AHEAD)
  reserve_tokens(owner, more)
  call('HINCRBY', JOB .. id, 'budgeted', more)
  return false
end

local function times_out(id)
  if not (any_overdue and is_overdue({deadline = call('HGET', JOB .. id, 'deadline')})) then
    return false
  end
  time_out(fetch(id))
  return true
end

-- Append an entry in the middle of an attempt. Nearly all are such, so this reads few fields.
local function append_plain(id, lease, after, number, stored, text)
  local name = JOB .. id
  local holder, logged, token_at, reserved, budgeted = unpack(call('HMGET', name,
    'lease', 'tokens', 'token_at', 'reserved', 'budgeted'))
  if holder ~= lease or lease == '' then return -1 end
  if logged ~= after then return tonumber(logged) end
  local last = number + 0
  if exceeds_budget(id, last, budgeted) then return -1 end
  model = model or call('HGET', name, 'model')
  log_entry(id, number, stored, text, last - after, token_at)
  call('HSET', name, 'tokens', number, 'token_at', NOW)
  return (fills_quota(id, last, reserved) or times_out(id)) and -1 or last
end

-- The fields that an attempt's first token sets.
local function first_fields(job, cached)
  if job.tokens ~= '0' then return {'turn_at', NOW} end
  cached = string.format('%d', math.max(0, math.min(cached + 0, job.prompt_tokens + 0)))
  job.cached = cached
  observe('first_token', job.model, now - job.created, 1)
  count('prompt_tokens', job.model, job.prompt_tokens)
  count('cached_tokens', job.model, cached)
  return {'turn_at', NOW, 'cached', cached, 'first_token_at', NOW}
end

-- Take over the prompt's logprobs from stage.lua. Answers false if Redis has lost some of them.
local function take_staged(id, bytes)
  if bytes == '0' then return true end
  return call('STRLEN', key('scores', id)) == tonumber(bytes) and call('PERSIST', key('scores', id))
end

local function outgrow(job)
  if not first_to_meet(known_offers(job.queue), job) then return finish(job, 'completed', 'length') end
  call('SADD', key('outgrown'), job.id)
  requeue(job, 'outgrown')
end

local function append(id, lease, after, number, stored, text)
  local held, cached, staged, reason, problem = take(), take(), take(), take(), take()
  local job = fetch(id)
  if not is_held_by(job, lease) then return -1 end
  if job.tokens ~= after then return tonumber(job.tokens) end
  if number ~= after then
    if after == '0' and not take_staged(id, staged) then return 0 end
    if exceeds_budget(id, number + 0, job.budgeted) then return -1 end
    job.budgeted = job.budgeted and call('HGET', JOB .. id, 'budgeted')
    local fields = job.tokens == job.tokens_before and first_fields(job, cached) or {}
    model, job.tokens, job.held = job.model, number, held
    log_entry(id, number, stored, text, number - after, job.token_at)
    call('HSET', JOB .. id, 'tokens', number, 'held', held, 'token_at', NOW, unpack(fields))
  end
  if reason == 'outgrown' then outgrow(job)
  elseif reason == 'error' then finish(job, 'failed', reason, problem)
  elseif reason ~= '' then finish(job, 'completed', reason)
  elseif not (fills_quota(id, number + 0, job.reserved) or times_out(id)) then return number + 0 end
  return -1
end

while has_more() do
  local how = ARGV[taken + 1] == 'plain' and append_plain or append
  taken = taken + 7
  answers[#answers + 1] = how(unpack(ARGV, taken - 5, taken))
end
if model then count('tokens', model, made) end
for gap, times in pairs(gaps) do observe('token_gap', model, gap, times) end
return {answers, read}
