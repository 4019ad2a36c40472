-- Shared: what Redis notes for the archive, if the store has one. A kind is 'job' or 'file'.
-- `unarchived:KIND` has the things that may move, by when they became complete. `tombstones` has
-- what is gone here and may still be in the database, until a mover has erased it there.
local archive = {}

function archive.is_used()
  if memo.has_archive == nil then memo.has_archive = call('EXISTS', key('archive')) == 1 end
  return memo.has_archive
end

function archive.await(kind, id)
  if archive.is_used() then call('ZADD', key('unarchived', kind), NOW, id) end
end

function archive.forget(kind, id)
  if archive.is_used() then call('ZREM', key('unarchived', kind), id) end
end

-- Each gets a new number, so that a mover takes away only the one that it has acted on.
function archive.bury(kind, id)
  if not archive.is_used() then return end
  call('ZADD', key('tombstones'), call('HINCRBY', key('archive'), 'buried', 1), kind .. ' ' .. id)
end

-- The rest of the arguments are each key with a quota, and the bytes that it has in the database.
function archive.note_storage()
  while has_more() do
    local owner, bytes = take(), take()
    if call('HGET', key('archived_bytes'), owner) ~= bytes then
      call('HSET', key('archived_bytes'), owner, bytes)
    end
  end
end

-- Two Bloom filters of a megabyte hold the idempotency keys that have moved, so that a new key
-- seldom needs the database. The older takes no more, and expires with the last job that it knows.
archive.FILTERS, archive.FILTER_BITS = {key('archived_keys', 'new'), key('archived_keys', 'old')}, 8 * (2^20 - 64)

function archive.bits_of(digest)
  local mixed, bits = redis.sha1hex(digest), {}
  for i = 1, 3 do
    bits[i] = string.format('%d', tonumber(mixed:sub(7 * i - 6, 7 * i), 16) % archive.FILTER_BITS)
  end
  return bits
end

function archive.may_have_key(digest)
  if not archive.is_used() then return false end
  local bits = archive.bits_of(digest)
  for _, filter in ipairs(archive.FILTERS) do
    local count = 0
    for _, bit in ipairs(bits) do count = count + call('GETBIT', filter, bit) end
    if count == #bits then return true end
  end
  return false
end
