-- Shared: the steps that a job's changes of state are made of. Its field `card` names its queue.

local STRIKES = 3
local ATTEMPTS_LISTED = 100
-- Each worker, by when all its leases lapse.
local LEASES = key('leaseholders')
-- Redis serves nobody else during a script, so none changes the state of more jobs than this.
local MAX_JOBS_PER_SCRIPT = 25

local STATE = {
  'status', 'card', 'model', 'owner', 'priority', 'order', 'created', 'deadline', 'retention',
  'lease', 'worker', 'attempts', 'history', 'strikes', 'tokens', 'tokens_before', 'prompt_tokens',
  'cached', 'held', 'idempotency', 'needs', 'context', 'leaf', 'follows', 'token_bytes', 'reserved',
}

local function fetch(id, fields)
  local job = hash(key('job', id), fields or STATE)
  job.id = id
  return job.status and job or nil
end

local function is_open(job)
  return job.status == 'queued' or job.status == 'running'
end

-- Ids sort by time, so an index needs no score.
local function index(verb, id, owner, status)
  local name = key('index', owner == '' and '*' or owner, status)
  if verb == 'ZADD' then redis.call(verb, name, 0, id) else redis.call(verb, name, id) end
  if owner ~= '' then index(verb, id, '', status) end
end

local function announce(id, number, event)
  redis.call('PUBLISH', key('events', id), number .. ' ' .. event)
end

-- Those who wait only for the end have a channel of their own, so tokens cost them nothing.
local function log_end(id, number, event)
  redis.call('XADD', key('log', id), '0-' .. number, 'e', event)
  announce(id, number, event)
  redis.call('PUBLISH', key('end', id), number .. ' ' .. event)
end

-- The arguments after `status` are more fields to set, and their values.
local function move(job, status, ...)
  if job.status then index('ZREM', job.id, job.owner, job.status) end
  index('ZADD', job.id, job.owner, status)
  redis.call('HSET', key('job', job.id), 'status', status, ...)
  job.status = status
end

local function enqueue(job)
  move(job, 'queued')
  add_waiting(job)
end

local function close_attempt(job, why)
  redis.call('ZREM', key('leases'), job.id) -- where a worker of format 1 has its own
  redis.call('HDEL', key('running', job.worker), job.lease)
  redis.call('HDEL', key('job', job.id), 'lease', 'lane', 'resumed', 'prompt_progress')
  leave_seat(job)
  local ending = table.concat({'', now, job.tokens, why}, ' ')
  redis.call('HSET', key('job', job.id), 'history', job.history .. ending .. '\n')
  job.lease = nil
end

local function failure(code, message)
  return '{"code":"' .. code .. '","message":"' .. message .. '"}'
end

local MODEL_REMOVED = failure('model_removed', 'The model was removed before this job could end.')

-- A job's part of a conversation gets a key of its own, since later jobs may need it for longer.
local function add_link(job)
  local id = job.id
  local link = hash(key('job', id), {'follows', 'items'})
  if not link.items then return end
  redis.call('HDEL', key('job', id), 'items')
  redis.call('HSET', key('link', id), 'follows', link.follows, 'items', link.items,
    'has_job', 1, 'followers', 0, 'owner', job.owner)
  charge_storage(job.owner, key('job', id), -#link.items)
  charge_storage(job.owner, key('link', id), #link.items)
  if redis.call('EXISTS', key('link', link.follows)) == 1 then
    redis.call('HINCRBY', key('link', link.follows), 'followers', 1)
  end
  -- Until the store is upgraded, a process that knows no links may delete or expire the job.
  if tonumber(redis.call('HGET', key('store'), 'format')) ~= FORMAT then
    redis.call('SADD', key('unchecked_links'), id)
  end
end

-- Delete a link and those before it that nothing else holds. The reaper ends a long chain.
local links_left = 200
local function drop_links(id)
  local link = hash(key('link', id), {'follows', 'followers', 'has_job'})
  while link.followers == '0' and not link.has_job do
    if links_left == 0 then return redis.call('SADD', key('loose_links'), id) end
    links_left = links_left - 1
    free_storage(redis.call('HGET', key('link', id), 'owner') or '', key('link', id))
    redis.call('DEL', key('link', id))
    id = link.follows
    if redis.call('EXISTS', key('link', id)) == 0 then return end
    redis.call('HINCRBY', key('link', id), 'followers', -1)
    link = hash(key('link', id), {'follows', 'followers', 'has_job'})
  end
end

local function release_link(id)
  if redis.call('HDEL', key('link', id), 'has_job') == 1 then drop_links(id) end
end

local function keys_of(job)
  local names = {key('job', job.id), key('log', job.id), key('text', job.id),
    key('scores', job.id)}
  if job.idempotency then names[#names + 1] = key('idempotency', job.idempotency) end
  return names
end

local function expire_at(job, expires)
  for _, name in ipairs(keys_of(job)) do redis.call('PEXPIREAT', name, expires) end
  if job.reserved then look_again(job.owner, key('job', job.id), expires) end
  redis.call('ZADD', key('expiry'), expires, table.concat({job.id, job.status, job.owner}, ' '))
end

-- A delivery holds all that its event needs, since it may outlive its job or batch.
local function notify(subject, id, status, reason)
  local found = hash(subject, {'webhook', 'metadata', 'owner'})
  if not found.webhook then return end
  redis.call('HSET', key('delivery', id), 'subject', subject, 'webhook', found.webhook,
    'created', now, 'status', status, 'reason', reason, 'metadata', found.metadata,
    'owner', found.owner)
  charge_storage(found.owner, key('delivery', id), RECORD_BYTES + #found.webhook + #found.metadata)
  redis.call('ZADD', key('deliveries'), now, id)
end

local function finish(job, status, reason, problem)
  if job.lease then close_attempt(job, reason == 'timeout' and reason or status) end
  remove_waiting(job)
  redis.call('ZREM', key('deadlines'), job.id)
  move(job, status)
  local expires = now + job.retention
  redis.call('HSET', key('job', job.id), 'finished', now, 'expires', expires,
    'finish_reason', reason, 'error', problem or 'null')
  log_end(job.id, job.tokens + 1, table.concat({
    '{"status":"', status, '","finish_reason":"', reason, '","text":', job.held,
    ',"usage":{"prompt_tokens":', job.prompt_tokens, ',"completion_tokens":', job.tokens,
    ',"cached_tokens":', job.cached, '},"error":', problem or 'null', '}',
  }))
  notify(key('job', job.id), job.id, status, reason)
  -- Only a worker needs the prompt, which repeats the whole conversation.
  if job.follows then redis.call('HDEL', key('job', job.id), 'spec') end
  expire_at(job, expires)
  redis.call('ZADD', key('models'), 'XX', 'GT', now, job.card)
  if job.reserved then
    charge_storage(job.owner, key('job', job.id), (job.tokens - job.reserved) * job.token_bytes)
  end
  count('jobs_' .. status, job.model, 1)
  if job.owner ~= '' then
    local usage, started = key('usage', job.owner), job.attempts ~= '0'
    redis.call('HINCRBY', usage, 'jobs', 1)
    redis.call('HINCRBY', usage, 'prompt_tokens', started and job.prompt_tokens or 0)
    redis.call('HINCRBY', usage, 'completion_tokens', job.tokens)
  end
end

-- Leave nothing of a job. One that is still open gets no end, so nothing is counted or sent.
local function discard(job)
  if job.lease then close_attempt(job, 'released') end
  remove_waiting(job)
  redis.call('ZREM', key('deadlines'), job.id)
  index('ZREM', job.id, job.owner, job.status)
  redis.call('ZREM', key('expiry'), table.concat({job.id, job.status, job.owner}, ' '))
  free_storage(job.owner, key('job', job.id))
  redis.call('UNLINK', unpack(keys_of(job)))
  release_link(job.id)
  note_erasure()
end

local function erase(job)
  if is_open(job) then finish(job, 'cancelled', 'cancelled') end
  discard(job)
end

local function is_overdue(job)
  return job.deadline and tonumber(job.deadline) <= now
end

local function time_out(job)
  local seconds = (job.deadline - job.created) / 1000
  finish(job, 'failed', 'timeout',
    failure('timeout', 'The job did not end within its timeout of ' .. seconds .. ' s.'))
end

-- An attempt that went down with its worker before making a token is a strike against its job.
local function requeue(job, why, blamed)
  close_attempt(job, why)
  count('attempts_' .. why, job.model, 1)
  if blamed and job.tokens == job.tokens_before then
    job.strikes = redis.call('HINCRBY', key('job', job.id), 'strikes', 1)
  end
  if tonumber(job.strikes) >= STRIKES then
    return finish(job, 'failed', 'error', failure('too_many_attempts', 'Its worker died or hung in '
      .. STRIKES .. ' attempts that made no token, so the job itself is the likely cause.'))
  end
  if not is_served(job.card) then return finish(job, 'failed', 'error', MODEL_REMOVED) end
  enqueue(job)
  announce(job.id, 0, '')
end

-- Fail up to `most` of a queue's waiting jobs, and answer how many.
local function fail_waiting(queue, most, problem)
  local ids = redis.call('ZRANGE', key('waiting', queue), 0, most - 1)
  for _, id in ipairs(ids) do
    local job = fetch(id)
    if job then finish(job, 'failed', 'error', problem) end
    redis.call('ZREM', key('waiting', queue), id)
  end
  return #ids
end
