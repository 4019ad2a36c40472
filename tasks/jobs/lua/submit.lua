-- (nothing) -> queued, for all of a request's jobs or none.
-- Answers the outcome, the ids, and how many Celery messages each offer is to get.
-- The jobs come 'whole', or their fields are 'staged'. Before staging, 'check' only refuses.
local mode, queue, owner, idempotency, fingerprint = take(), take(), take(), take(), take()
local max_queued, max_open, bytes = tonumber(take()), tonumber(take()), 0

local jobs, ids = {}, {}
while taken < #ARGV do
  local job = {id = take(), priority = take(), timeout = tonumber(take()), fields = {}}
  job.needs, job.context, job.prompt_tokens = take(), take(), take()
  job.bytes, job.token_bytes, job.reserved, job.size = take(), take(), take(), tonumber(take())
  bytes = bytes + job.bytes
  for j = 1, mode == 'whole' and 2 * job.size or 0 do job.fields[j] = take() end
  jobs[#jobs + 1], ids[#ids + 1] = job, job.id
end
ids = table.concat(ids, ' ')

if redis.call('EXISTS', key('job', jobs[1].id)) == 1 then return {'repeat', ids, {}} end
if idempotency ~= '' then
  local earlier = hash(key('idempotency', idempotency), {'fingerprint', 'ids'})
  if earlier.ids then
    return earlier.fingerprint == fingerprint and {'repeat', earlier.ids, {}} or {'key_reused'}
  end
end

local asked = #jobs

-- Others cannot fill a key's own part of the queue: the limit, divided among the keys that wait.
local function is_within_share()
  local seen, keys, own = {[owner] = true}, 1, asked
  for _, lane in ipairs(redis.call('ZRANGE', key('turns', queue), 0, -1)) do
    local whose = lane:sub(3)
    if whose == owner then own = own + redis.call('ZCARD', key('lane', queue, lane)) end
    if not seen[whose] then seen[whose], keys = true, keys + 1 end
  end
  return keys > 1 and own <= math.max(1, max_queued / keys)
end

local model = is_served(queue)
if not model then return {'model_gone'} end
if max_queued >= 0 and count_waiting(queue) + asked > max_queued
    and not is_within_share() then
  return {'queue_full'}
end
if max_open >= 0 and asked + redis.call('ZCARD', key('index', owner, 'queued'))
    + redis.call('ZCARD', key('index', owner, 'running')) > max_open then
  return {'owner_full'}
end
local reserved = 0
for _, job in ipairs(jobs) do reserved = reserved + job.token_bytes * job.reserved end
local no_room = lacks_room(mode == 'staged' and 0 or bytes)
local refusal = beyond_quota(owner, bytes + reserved) or (no_room and {no_room})
if refusal or mode == 'check' then return refusal or {'admitted'} end
for _, job in ipairs(mode == 'staged' and jobs or {}) do
  if redis.call('HLEN', key('unsubmitted', job.id)) ~= job.size then
    return {'staged_lost', 'Redis lost part of a job while it was being stored'}
  end
end

for i, job in ipairs(jobs) do
  local name = key('job', job.id)
  if mode == 'staged' then
    redis.call('RENAME', key('unsubmitted', job.id), name)
    redis.call('PERSIST', name)
  end
  job.card, job.owner, job.order = queue, owner, redis.call('HINCRBY', key('store'), 'order', 1)
  job.tokens, job.strikes = 0, 0
  redis.call('HSET', name, 'card', queue, 'model', model, 'owner', owner, 'order', job.order,
    'priority', job.priority, 'created', now, 'attempts', 0, 'history', '', 'strikes', 0,
    'tokens', 0, 'cached', 0, 'held', '""', 'needs', job.needs, 'context', job.context,
    unpack(job.fields))
  if charge_storage(owner, name, job.bytes + job.token_bytes * job.reserved) then
    redis.call('HSET', name, 'token_bytes', job.token_bytes, 'reserved', job.reserved)
  end
  if job.timeout > 0 then
    redis.call('HSET', name, 'deadline', now + job.timeout)
    redis.call('ZADD', key('deadlines'), now + job.timeout, job.id)
  end
  if i == 1 and idempotency ~= '' then
    redis.call('HSET', name, 'idempotency', idempotency)
    redis.call('HSET', key('idempotency', idempotency), 'fingerprint', fingerprint, 'ids', ids)
  end
  add_link(job)
  enqueue(job)
end
count('jobs_submitted', model, #jobs)

local messages = {}
for _, offer in ipairs(known_offers(queue)) do
  local met = 0
  for _, job in ipairs(jobs) do met = met + (meets(offer, job) and 1 or 0) end
  if met > 0 then messages[#messages + 1] = {route_of(queue, offer), met} end
end
return {'stored', ids, messages}
