-- (nothing) -> queued, for the jobs of several requests: of each request, all or none.
-- Answers each request's outcome, and the Celery messages to send.
-- A request's jobs come 'whole', or their fields are 'staged'. Before staging, 'check' only refuses.
-- A request that is answered 'images_missing' comes again once those are staged.
-- One that is answered 'key_archived' comes again if the archive does not have its idempotency key.
-- flags: none

local function take_request()
  local request = {mode = take(), queue = take(), owner = take(), idempotency = take(),
    fingerprint = take(), is_unarchived = take() == '1',
    max_queued = tonumber(take()), max_open = tonumber(take()),
    call = take(), process = take(), may_rejoin = take() == '1', bytes = 0, reserved = 0}
  request.tokens = 0
  local ids = {}
  for i = 1, tonumber(take()) do
    local job = {id = take(), kind = take(), priority = take(), timeout = tonumber(take()),
      needs = take(), context = take(), prompt_tokens = take(), has_link = take() == '1',
      images = take(), prefixes = take(),
      bytes = take(), token_bytes = take(), reserved = take(), budgeted = take(),
      fields = tonumber(take()), queue = request.queue, owner = request.owner, tokens = 0, crashes = 0}
    job.first_field = taken + 1
    if request.mode == 'whole' then taken = taken + 2 * job.fields end
    job.last_field = taken
    request.bytes = request.bytes + job.bytes
    request.reserved = request.reserved + job.token_bytes * job.reserved
    request.tokens = request.tokens + job.prompt_tokens + job.budgeted
    request[i], ids[i] = job, job.id
  end
  request.ids = table.concat(ids, ' ')
  return request
end

-- Others cannot fill a key's own part of the queue: the limit, divided among the keys that wait.
local function is_within_share(request)
  local seen, keys, own = {[request.owner] = true}, 1, #request
  for _, lane in ipairs((read_lanes(request.queue))) do
    local whose = lane.name:sub(3)
    if whose == request.owner then own = own + lane.size end
    if lane.size > 0 and not seen[whose] then seen[whose], keys = true, keys + 1 end
  end
  return keys > 1 and own <= math.max(1, request.max_queued / keys)
end

local function refusal_of(request)
  local queue, owner = request.queue, request.owner
  if request.idempotency ~= '' then
    local earlier = hash(key('idempotency', request.idempotency), {'fingerprint', 'ids'})
    if earlier.ids then
      return earlier.fingerprint == request.fingerprint and {'repeat', earlier.ids} or {'key_reused'}
    end
    if not request.is_unarchived and archive.may_have_key(request.idempotency) then
      return {'key_archived'}
    end
  end
  if call('EXISTS', JOB .. request[1].id) == 1 then return {'repeat', request.ids} end
  local rejoined = request.may_rejoin and rejoin(request)
  if rejoined then return rejoined end
  local known = within(memo, 'queues')
  known[queue] = known[queue] or {model = is_served(queue), size = call('ZCARD', key('waiting', queue))}
  if not known[queue].model then return {'model_gone'} end
  if request.tokens > tokens_left(owner) then
    local budget = budget_of(owner)
    return {'beyond_budget', request.tokens, budget.most, budget.used, budget.reserved, today() + 0}
  end
  if request.max_queued >= 0 and known[queue].size + #request > request.max_queued
      and not is_within_share(request) then
    return {'queue_full'}
  end
  if request.max_open >= 0 and #request + call('ZCARD', key('index', owner, 'queued'))
      + call('ZCARD', key('index', owner, 'running')) > request.max_open then
    return {'owner_full'}
  end
  local missing, image_bytes = survey_images(request)
  local refusal = beyond_quota(owner, request.bytes + request.reserved + image_bytes)
  local to_write = (request.mode == 'staged' and 0 or request.bytes) + (missing[1] and image_bytes or 0)
  local no_room = not refusal and lacks_room(to_write)
  if refusal or no_room then return refusal or {no_room} end
  if missing[1] and request.mode ~= 'check' then return {'images_missing', unpack(missing)} end
  for _, job in ipairs(request.mode == 'staged' and request or {}) do
    if call('HLEN', key('unsubmitted', job.id)) ~= job.fields then
      return {'staged_lost', 'Redis lost part of a job while it was being stored'}
    end
  end
end

-- A job's part of a conversation gets a key of its own, since later jobs may need it for longer.
local function add_link(job)
  local name, link = key('link', job.id), hash(JOB .. job.id, {'follows', 'items'})
  call('HDEL', JOB .. job.id, 'items')
  call('HSET', name, 'follows', link.follows, 'items', link.items, 'has_job', 1, 'followers', 0,
    'owner', job.owner)
  charge_storage(job.owner, JOB .. job.id, -#link.items)
  charge_storage(job.owner, name, #link.items)
  -- Where the link before is in the archive, this count alone keeps it there.
  if call('EXISTS', key('link', link.follows)) == 1 or (link.follows ~= '' and archive.is_used()) then
    call('HINCRBY', key('link', link.follows), 'followers', 1)
  end
end

local function store(job, model, is_staged)
  local name = JOB .. job.id
  if is_staged then
    call('RENAME', key('unsubmitted', job.id), name)
    call('PERSIST', name)
  end
  memo.order = (memo.order or call('HGET', key('store'), 'sequence') or 0) + 1
  job.order = string.format('%d', memo.order)
  move(job, 'queued', 'kind', job.kind, 'queue', job.queue, 'model', model, 'owner', job.owner,
    'order', job.order, 'priority', job.priority, 'created', NOW, 'attempts', '0', 'history', '',
    'crashes', '0', 'tokens', '0', 'cached', '0', 'held', '""', 'needs', job.needs,
    'context', job.context, 'prompt_tokens', job.prompt_tokens,
    unpack(ARGV, job.first_field, job.last_field))
  if charge_storage(job.owner, name, job.bytes + job.token_bytes * job.reserved) then
    call('HSET', name, 'token_bytes', job.token_bytes, 'reserved', job.reserved)
  end
  if tokens_left(job.owner) < math.huge then
    reserve_tokens(job.owner, job.prompt_tokens + job.budgeted)
    call('HSET', name, 'budgeted', job.budgeted)
  end
  if job.timeout > 0 then
    call('HSET', name, 'deadline', now + job.timeout)
    call('ZADD', key('deadlines'), now + job.timeout, job.id)
  end
  if job.has_link then add_link(job) end
  job.seeks_home = job.prefixes ~= '' and affinity.is_needed(job.queue)
  if job.seeks_home then call('HSET', name, 'prefixes', job.prefixes) end
  add_waiting(job)
end

local function submit(request)
  local refusal = refusal_of(request)
  if refusal or request.mode == 'check' then return refusal or {'admitted'} end
  local queue = memo.queues[request.queue]
  for _, job in ipairs(request) do
    store(job, queue.model, request.mode == 'staged')
    if job.images ~= '' then hold_images(job, request[1].id) end
  end
  if request.idempotency ~= '' then
    call('HSET', JOB .. request[1].id, 'idempotency', request.idempotency)
    call('HSET', key('idempotency', request.idempotency), 'fingerprint', request.fingerprint,
      'ids', request.ids)
  end
  if request.call ~= '' then note_call(request, request.ids) end
  queue.size = queue.size + #request
  count('jobs_submitted', queue.model, #request)
  return {'stored', request.ids}
end

local outcomes = {}
while has_more() do outcomes[#outcomes + 1] = submit(take_request()) end
if memo.order then call('HSET', key('store'), 'sequence', string.format('%d', memo.order)) end
return {outcomes, messages_to_send()}
