-- Shared: the one account of what a key with a quota keeps in Redis. `usage:OWNER` has the quota and
-- the total, `sizes:OWNER` the bytes of each thing under the name of its main Redis key, and
-- `stored:OWNER` when to see whether that has expired.

-- Each thing is charged this for its own record, or many tiny ones would be free.
local RECORD_BYTES = 1024

local function quota_of(owner)
  if owner == '' then return false end
  local known = within(memo, 'quotas')
  if known[owner] == nil then
    known[owner] = tonumber(call('HGET', key('usage', owner), 'max_storage')) or false
  end
  return known[owner]
end

local function look_again(owner, name, at)
  if quota_of(owner) then call('ZADD', key('stored', owner), 'XX', at, name) end
end

-- Count `bytes` more, or fewer, for something that the key keeps. Answers whether it has a quota.
local function charge_storage(owner, name, bytes)
  if not quota_of(owner) then return false end
  bytes = string.format('%d', bytes)
  call('HINCRBY', key('sizes', owner), name, bytes)
  call('HINCRBY', key('usage', owner), 'stored_bytes', bytes)
  call('ZADD', key('stored', owner), 'NX', now + 600000, name)
  return true
end

local function free_storage(owner, name)
  local bytes = owner ~= '' and call('HGET', key('sizes', owner), name)
  if not bytes then return end
  call('HINCRBY', key('usage', owner), 'stored_bytes', string.format('%d', 0 - bytes))
  call('HDEL', key('sizes', owner), name)
  call('ZREM', key('stored', owner), name)
end

-- Answers the key's bytes, with those in the archive, after taking off some of what has expired.
local function storage_used(owner)
  local stored = key('stored', owner)
  for _, name in ipairs(call('ZRANGEBYSCORE', stored, '-inf', now, 'LIMIT', 0, 500)) do
    local expires = call('PEXPIRETIME', name)
    if expires == -1 then expires = now + 600000 end
    if expires > now then call('ZADD', stored, expires, name)
    else free_storage(owner, name) end
  end
  return tonumber(call('HGET', key('usage', owner), 'stored_bytes') or 0)
    + (call('HGET', key('archived_bytes'), owner) or 0)
end

-- Answers the refusal if the key may not keep `bytes` more, or false.
local function beyond_quota(owner, bytes)
  local most = quota_of(owner)
  local used = most and storage_used(owner)
  return most and used + bytes > most and {'storage_full', used, bytes, most} or false
end

-- Answers the refusal if Redis, or the key, has no room for new work of this size, or false.
local function refuse_storage(owner, bytes)
  local no_room = lacks_room(bytes)
  return beyond_quota(owner, bytes) or (no_room and {no_room})
end
