-- Shared: the clock, the keys, the counters, and a call's arguments.
-- Lua has no rollback, so a function checks before it writes. Specs, events and errors are opaque
-- strings here, since cjson rounds 64-bit numbers and turns [] into {}.

local call = redis.call
-- These belong to one call. `NOW` is `now` as text, since Redis is slow to print a number.
local ARGV, taken, now, NOW, LEASE_MS
-- What a call has read already, and what it writes once at its end however many jobs it changes.
local memo
local verbs, at_end = {}, {}

local function call_verb(verb, arguments)
  local clock = read_clock()
  now = clock[1] * 1000 + math.floor(clock[2] / 1000)
  NOW, memo = string.format('%d', now), {}
  ARGV, taken, LEASE_MS = arguments, 1, tonumber(arguments[1])
  local answer = verbs[verb]()
  for _, write in ipairs(at_end) do write() end
  ARGV, memo = nil, nil
  return answer
end

-- The next argument.
local function take()
  taken = taken + 1
  return ARGV[taken]
end

local function has_more()
  return taken < #ARGV
end

-- The table under `name` in another, which is made if it is not there.
local function within(outer, name)
  local inner = outer[name]
  if not inner then
    inner = {}
    outer[name] = inner
  end
  return inner
end

-- Nearly every command needs one, so they are made without a table.
local function key(kind, name, part, more)
  if name == nil then return PREFIX .. kind end
  if part == nil then return PREFIX .. kind .. ':' .. name end
  return PREFIX .. kind .. ':' .. name .. ':' .. part .. (more and ':' .. more or '')
end

local function hash(name, fields)
  local values, found = call('HMGET', name, unpack(fields)), {}
  for i = 1, #fields do found[fields[i]] = values[i] or nil end
  return found
end

-- Add to a field of a hash, at the call's end.
local function add_to(name, field, amount)
  local sums = within(within(memo, 'sums'), name)
  sums[field] = (sums[field] or 0) + amount
end

table.insert(at_end, function()
  for name, sums in pairs(memo.sums or {}) do
    for field, sum in pairs(sums) do
      if sum ~= 0 then call('HINCRBY', name, field, string.format('%d', sum)) end
    end
  end
end)

local COUNTERS = key('counters')

local function count(name, model, amount)
  add_to(COUNTERS, name .. '||' .. model, amount)
end

local BOUNDS = {}
for i, ms in ipairs(BUCKETS_MS) do BOUNDS[i] = '|' .. ms .. '|' end

local function observe(name, model, ms, times)
  local bucket = 1
  while BUCKETS_MS[bucket] and ms > BUCKETS_MS[bucket] do bucket = bucket + 1 end
  add_to(COUNTERS, name .. (BOUNDS[bucket] or '|inf|') .. model, times)
  count(name, model, math.max(0, ms) * times)
end

-- Have the append-only file rewritten soon, since it still holds text that is now gone.
local function note_erasure()
  add_to(key('store'), 'erasures', 1)
end

-- Answer why new work must be refused, or false. The last of the disk, and the last fifth of the
-- memory, are kept for the tokens of the jobs that were accepted.
local function lacks_room(bytes)
  if not memo.room then
    memo.is_disk_low, memo.room = call('EXISTS', key('disk_low')) == 1, math.huge
    local memory = redis.pcall('INFO', 'memory')
    local limit = type(memory) == 'string' and tonumber(memory:match('\nmaxmemory:(%d+)')) or 0
    if limit > 0 then memo.room = 0.8 * limit - memory:match('\nused_memory:(%d+)') end
  end
  if memo.is_disk_low then return 'disk_low' end
  if bytes > memo.room then return 'redis_full' end
  memo.room = memo.room - bytes
  return false
end
