-- What every script starts with: the clock, the keys, the counters and its arguments.
-- Lua has no rollback, so a script checks before it writes. Specs, events and errors are opaque
-- strings here, since cjson rounds 64-bit numbers and turns [] into {}.

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Nearly every command needs one, so the short ones are made without a table.
local function key(kind, name, part, more)
  if name == nil then return PREFIX .. kind end
  if part == nil then return PREFIX .. kind .. ':' .. name end
  return PREFIX .. kind .. ':' .. name .. ':' .. part .. (more and ':' .. more or '')
end

-- A full Redis refuses a script's first write if it could use memory, and none after that.
local function even_when_full()
  redis.call('DEL', key('nothing'))
end

-- Answer why new work must be refused, or false. The last of the disk, and the last fifth of the
-- memory, are kept for the tokens of the jobs that were accepted.
local function lacks_room(bytes)
  if redis.call('EXISTS', key('disk_low')) == 1 then return 'disk_low' end
  local memory = redis.pcall('INFO', 'memory')
  if type(memory) ~= 'string' then return false end
  local limit = tonumber(memory:match('\nmaxmemory:(%d+)')) or 0
  local used = tonumber(memory:match('\nused_memory:(%d+)')) or 0
  return limit > 0 and used + bytes > 0.8 * limit and 'redis_full'
end

-- Have the append-only file rewritten soon, since it still holds text that is now gone.
local function note_erasure()
  redis.call('HINCRBY', key('store'), 'erasures', 1)
end

local function hash(name, fields)
  local values, found = redis.call('HMGET', name, unpack(fields)), {}
  for i, field in ipairs(fields) do found[field] = values[i] or nil end
  return found
end

local function count(name, model, amount)
  if amount ~= 0 then redis.call('HINCRBY', key('counters'), name .. '||' .. model, amount) end
end

local function observe(name, model, ms, times)
  local bound = 'inf'
  for _, each in ipairs(BUCKETS_MS) do
    if ms <= each then bound = each break end
  end
  redis.call('HINCRBY', key('counters'), name .. '|' .. bound .. '|' .. model, times)
  count(name, model, math.max(0, ms) * times)
end

-- ARGV, taken in order.
local taken = 0
local function take()
  taken = taken + 1
  return ARGV[taken]
end
