-- Take some jobs, or files, that are due to move. Those that have not moved after a while come due
-- again. Answers whether more are waiting, and their ids.
local MOST, MOST_BYTES, RETRY_MS = 100, 2^21, 10000
local kind, due_at, unstored_ms, room = take(), now - take(), tonumber(take()), tonumber(take())
local waiting, taken_ids, bytes = key('unarchived', kind), {}, 0

-- All that is complete has an entry in its kind's expiry.
local cursor = call('HGET', key('archive'), kind)
if cursor then
  local expiry = kind == 'job' and key('expiry') or key('catalogue', 'expiry')
  local page = call('ZSCAN', expiry, cursor, 'COUNT', 500)
  for i = 1, #page[2], 2 do
    local id = page[2][i]:match(kind == 'job' and '^(%S+)' or '^file (%S+)')
    local since = id and call('HGET', key(kind, id), kind == 'job' and 'finished' or 'created')
    if since then call('ZADD', waiting, 'NX', since, id) end
  end
  if page[1] == '0' then call('HDEL', key('archive'), kind)
  else call('HSET', key('archive'), kind, page[1]) end
end

-- These answer about how large a thing is, or nothing if it stays. Whatever ends the reason for
-- that lists it again. A job that is not to be stored never reaches the database.
local size_of = {}

function size_of.job(id)
  local name = JOB .. id
  local job = hash(name, {'finished', 'stays', 'retention', 'tokens', 'vectors'})
  if not job.finished or job.stays or tonumber(job.retention) <= unstored_ms
      or call('EXISTS', key('delivery', id)) == 1 then
    return nil
  end
  return call('HSTRLEN', name, 'request') + call('HSTRLEN', name, 'view') + 40 * job.tokens
    + call('STRLEN', key('scores', id)) + call('HSTRLEN', key('link', id), 'items')
    + (job.vectors or 0) * call('HSTRLEN', name, 'vector:1')
    + (call('EXISTS', key('holds', id)) == 1 and MOST_BYTES / 8 or 0)
end

function size_of.file(id)
  local file = hash(key('file', id), {'bytes', 'is_archived'})
  local stays = file.is_archived or call('EXISTS', key('users', id)) == 1
  return not stays and tonumber(file.bytes)
end

local found = call('ZRANGEBYSCORE', waiting, '-inf', string.format('%d', due_at), 'LIMIT', 0, MOST)
for _, id in ipairs(found) do
  if bytes > MOST_BYTES then break end
  local size = size_of[kind](id)
  if size then
    call('ZADD', waiting, string.format('%d', due_at + RETRY_MS), id)
    if bytes + size <= room then taken_ids[#taken_ids + 1], bytes = id, bytes + size end
  else
    call('ZREM', waiting, id)
  end
end
return {(cursor or #found == MOST or bytes > MOST_BYTES) and 1 or 0, taken_ids}
