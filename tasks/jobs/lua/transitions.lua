-- Shared: the steps that a job's changes of state are made of.

-- An attempt that makes so many tokens, or any vector, clears its job of the crashes before it.
local CLEARING_TOKENS = 8
local MAX_CRASHES = 4
-- Each worker, by when all its leases lapse.
local LEASES = key('leaseholders')
-- Redis serves nobody else during a call, so none ends or requeues more jobs than this unasked.
local MAX_JOBS_PER_CALL = 25
local JOB, LOG, TEXT, EVENTS = key('job', ''), key('log', ''), key('text', ''), key('events', '')

local STATE = {
  'status', 'kind', 'queue', 'model', 'owner', 'priority', 'order', 'created', 'deadline',
  'retention', 'lease', 'worker', 'attempts', 'history', 'crashes', 'cleared_in', 'tokens',
  'tokens_before', 'token_at', 'attempt_at', 'prompt_tokens', 'cached', 'held', 'idempotency',
  'needs', 'context', 'follows', 'token_bytes', 'reserved', 'budgeted', 'webhook', 'prefixes',
  'trace',
}
-- What `meets` and `position_of` read of a job.
local PLACE = {
  'status', 'kind', 'queue', 'owner', 'priority', 'order', 'crashes', 'needs', 'context',
  'prompt_tokens', 'tokens',
}

local function fetch(id, fields)
  local job = hash(JOB .. id, fields or STATE)
  job.id = id
  return job.status and job or nil
end

-- A job that nobody holds has the empty lease, which must not pass for one.
local function is_held_by(job, lease)
  return job and job.lease == lease and lease ~= ''
end

local function is_open(job)
  return job.status == 'queued' or job.status == 'running'
end

-- Ids sort by time, so an index needs no score.
local function index(verb, id, owner, status)
  local name = key('index', owner == '' and '*' or owner, status)
  if verb == 'ZADD' then call(verb, name, '0', id) else call(verb, name, id) end
  if owner ~= '' then index(verb, id, '', status) end
end

-- Tell a job's readers to look at it again.
local function announce(id)
  call('PUBLISH', EVENTS .. id, '0 ')
end

-- The arguments after `status` are more fields to set, and their values.
local function move(job, status, ...)
  if job.status then index('ZREM', job.id, job.owner, job.status) end
  index('ZADD', job.id, job.owner, status)
  call('HSET', JOB .. job.id, 'status', status, ...)
  job.status = status
end

-- Take a job from its worker, or out of its queue. The caller then stores its lease and history.
local function let_go(job, why)
  if job.status == 'queued' then return remove_waiting(job) end
  if call('HDEL', key('running', job.worker), job.lease) == 1 then
    tally(job.queue, lane_of(job), 'lane_slots', -1)
  end
  if job.trace then why = why .. ' ' .. call('HGET', JOB .. job.id, 'turn_at') end
  job.history = job.history .. ' ' .. NOW .. ' ' .. job.tokens .. ' ' .. why .. '\n'
end

local function failure(code, message)
  return '{"code":"' .. code .. '","message":"' .. message .. '"}'
end

local MODEL_REMOVED = failure('model_removed', 'The model was removed before this job could end.')

-- Delete a link of a conversation, and those before it that nothing else holds. The reaper ends a
-- long chain.
local function drop_links(id)
  local MAX_LINKS_PER_CALL, FIELDS = 200, {'follows', 'followers', 'has_job', 'owner'}
  local link = hash(key('link', id), FIELDS)
  while link.followers == '0' and not link.has_job do
    memo.links = (memo.links or 0) + 1
    if memo.links > MAX_LINKS_PER_CALL then return call('SADD', key('loose_links'), id) end
    free_storage(link.owner or '', key('link', id))
    call('DEL', key('link', id))
    release_images(id)
    archive.bury('link', id)
    id = link.follows
    if call('EXISTS', key('link', id)) == 0 then return end
    call('HINCRBY', key('link', id), 'followers', -1)
    link = hash(key('link', id), FIELDS)
  end
end

local function release_link(id)
  if call('HDEL', key('link', id), 'has_job') == 1 then drop_links(id) end
end

local function expiry_entry_of(job)
  return job.id .. ' ' .. job.status .. ' ' .. job.owner
end

-- Nothing of a job can be read without its hash. The reaper deletes the rest.
local function expire_at(job, expires)
  call('PEXPIREAT', JOB .. job.id, expires)
  if job.idempotency then call('PEXPIREAT', key('idempotency', job.idempotency), expires) end
  if job.reserved then look_again(job.owner, JOB .. job.id, expires) end
  call('ZADD', key('expiry'), expires, expiry_entry_of(job))
end

local function delete_keys(id)
  call('UNLINK', JOB .. id, LOG .. id, TEXT .. id, key('scores', id))
  release_images(id)
  archive.forget('job', id)
  note_erasure()
end

-- A delivery holds all that its event needs, since it may outlive its job or batch.
local function notify(subject, id, status, reason)
  local found = hash(subject, {'webhook', 'metadata', 'owner'})
  if not found.webhook then return end
  call('HSET', key('delivery', id), 'subject', subject, 'webhook', found.webhook, 'created', NOW,
    'status', status, 'reason', reason, 'metadata', found.metadata, 'owner', found.owner)
  charge_storage(found.owner, key('delivery', id), RECORD_BYTES + #found.webhook + #found.metadata)
  call('ZADD', key('deliveries'), NOW, id)
end

-- Leave what a traced job's spans are made of for an API process. The job itself may be gone by then.
local function account_for(job, reason, problem)
  local MAX_ACCOUNTS, KEPT_SECONDS, name = 10000, 3600, key('traces')
  local summary = {job.id, job.kind, job.status, reason, (problem or ''):match('"code":"([%w_]+)"') or '',
    job.created, NOW, job.prompt_tokens, job.tokens, job.cached, job.attempts}
  local account = table.concat({table.concat(summary, ' '), job.trace, job.history, job.model}, '\t')
  if call('RPUSH', name, account) > MAX_ACCOUNTS then call('LPOP', name) end
  call('EXPIRE', name, KEPT_SECONDS)
  call('HDEL', JOB .. job.id, 'trace')
end

local function count_end(job)
  count('jobs_' .. job.status, job.model, 1)
  within(memo, 'used')[job.queue] = true
  table.insert(within(memo, 'ended'), job.id)
  count_usage(job, 1)
end

-- Those who wait only for an end share one channel, so tokens cost them nothing.
table.insert(at_end, function()
  if not memo.ended then return end
  call('PUBLISH', key('ends'), table.concat(memo.ended, ' '))
  for queue in pairs(memo.used) do call('ZADD', key('models'), 'XX', 'GT', NOW, queue) end
end)

-- The arguments after `problem` are more fields to set, and their values.
local function finish(job, status, reason, problem, ...)
  local id, expires = job.id, string.format('%d', now + job.retention)
  if job.prefixes then affinity.note(job) end
  let_go(job, reason == 'timeout' and reason or status)
  if job.deadline then call('ZREM', key('deadlines'), id) end
  move(job, status, 'lease', '', 'history', job.history, 'finished', NOW, 'expires', expires,
    'finish_reason', reason, 'error', problem or 'null', ...)
  local number = string.format('%d', job.tokens + 1)
  local event = '{"status":"' .. status .. '","finish_reason":"' .. reason .. '","text":' .. job.held
    .. ',"usage":{"prompt_tokens":' .. job.prompt_tokens .. ',"completion_tokens":' .. job.tokens
    .. ',"cached_tokens":' .. job.cached .. '},"error":' .. (problem or 'null') .. '}'
  call('XADD', LOG .. id, '0-' .. number, 'e', event)
  call('PUBLISH', EVENTS .. id, number .. ' ' .. event)
  if job.trace then account_for(job, reason, problem) end
  if job.webhook then notify(JOB .. id, id, status, reason) end
  -- Only a worker needs the prompt, which repeats the whole conversation.
  if job.follows then call('HDEL', JOB .. id, 'spec') end
  expire_at(job, expires)
  archive.await('job', id)
  if job.reserved then
    charge_storage(job.owner, JOB .. id, (job.tokens - job.reserved) * job.token_bytes)
  end
  count_end(job)
end

-- Leave nothing of a job. One that is still open gets no end, so only its tokens are counted.
local function discard(job)
  if is_open(job) then
    let_go(job, 'released')
    call('ZREM', key('deadlines'), job.id)
    count_usage(job, 0)
  end
  index('ZREM', job.id, job.owner, job.status)
  call('ZREM', key('expiry'), expiry_entry_of(job))
  if job.reserved then free_storage(job.owner, JOB .. job.id) end
  if job.idempotency then call('DEL', key('idempotency', job.idempotency)) end
  if job.follows then release_link(job.id) end
  delete_keys(job.id)
end

-- Cancel a job and discard it, also from the archive. Answers whether Redis had it.
local function erase(id)
  local job = fetch(id, {'status', 'owner', 'reserved', 'idempotency', 'follows', 'stays'})
  if not (job and job.stays) then archive.bury('job', id) end
  if job and is_open(job) then
    job = fetch(id)
    finish(job, 'cancelled', 'cancelled')
  end
  if job then discard(job) end
  return job ~= nil
end

local function is_overdue(job)
  return job.deadline and tonumber(job.deadline) <= now
end

local function time_out(job)
  local seconds = (job.deadline - job.created) / 1000
  finish(job, 'failed', 'timeout',
    failure('timeout', 'The job did not end within its timeout of ' .. seconds .. ' s.'))
end

-- A crash counts against each job aboard whose attempt had not cleared it, and half if it had made
-- a token. Those that come to run apart have then had their last crashes to themselves.
local function requeue(job, why)
  local made = job.tokens - job.tokens_before
  if made >= CLEARING_TOKENS or job.cleared_in == job.attempts then
    job.crashes = 0
  elseif why == 'worker_lost' or why == 'worker_failed' then
    job.crashes = job.crashes + (made > 0 and 0.5 or 1)
  end
  count('attempts_' .. why, job.model, 1)
  let_go(job, why)
  move(job, 'queued', 'lease', '', 'history', job.history, 'crashes', job.crashes,
    'prompt_progress', '')
  if tonumber(job.crashes) >= MAX_CRASHES then
    return finish(job, 'failed', 'error', failure('too_many_attempts', 'Its worker or engine died'
      .. ' or hung in ' .. MAX_CRASHES .. ' or more attempts in a row, so the job itself is the likely cause.'))
  end
  if not is_served(job.queue) then return finish(job, 'failed', 'error', MODEL_REMOVED) end
  add_waiting(job)
  announce(job.id)
end

-- Fail up to `most` of a queue's waiting jobs, and answer how many.
local function fail_waiting(queue, most, problem)
  local ids = call('ZRANGE', key('waiting', queue), 0, most - 1)
  for _, id in ipairs(ids) do
    local job = fetch(id)
    if job then finish(job, 'failed', 'error', problem) end
    call('ZREM', key('waiting', queue), id)
  end
  return #ids
end

-- An entry of `running:WORKER` is a job's id and its lane. Answers the job, unless that is gone.
local function running_job(worker, lease, entry)
  local id, lane = entry:match('^(%S+) (.*)$')
  local job = fetch(id)
  if job and job.lease == lease then return job end
  call('HDEL', key('running', worker), lease)
  local queue = call('HGET', key('worker', worker), 'queue')
  if queue then tally(queue, lane, 'lane_slots', -1) end
end
