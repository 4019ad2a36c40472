-- queued | running -> failed, for some of the overdue jobs, and forget some of the expired ones.
-- Answers as the reaper's other steps do: no Celery messages, and whether more jobs are left.
even_when_full()
local MAX_EXPIRED = 8 * MAX_JOBS_PER_SCRIPT

local function due(name, most)
  return redis.call('ZRANGEBYSCORE', key(name), '-inf', now, 'LIMIT', 0, most)
end

local overdue = due('deadlines', MAX_JOBS_PER_SCRIPT)
for _, id in ipairs(overdue) do
  local job = fetch(id)
  if job then time_out(job) else redis.call('ZREM', key('deadlines'), id) end
end

-- A job's own keys expire by themselves, but Redis may hold them for long after that.
local expired = due('expiry', MAX_EXPIRED)
for _, entry in ipairs(expired) do
  local id, status, owner = entry:match('^(%S+) (%S+) (.*)$')
  index('ZREM', id, owner, status)
  redis.call('ZREM', key('expiry'), entry)
  redis.call('UNLINK', unpack(keys_of({id = id})))
  release_link(id)
end
local is_upgraded = tonumber(redis.call('HGET', key('store'), 'format')) == FORMAT
local unchecked = is_upgraded and redis.call('SPOP', key('unchecked_links'), MAX_EXPIRED) or {}
for _, id in ipairs(unchecked) do
  if redis.call('EXISTS', key('job', id)) == 0 then release_link(id) end
end
local loose = redis.call('SPOP', key('loose_links'), MAX_JOBS_PER_SCRIPT)
for _, id in ipairs(loose) do drop_links(id) end
if #expired + #loose > 0 then note_erasure() end
local has_more = #overdue == MAX_JOBS_PER_SCRIPT or #expired == MAX_EXPIRED or #loose > 0
return {{}, has_more and 1 or 0}
