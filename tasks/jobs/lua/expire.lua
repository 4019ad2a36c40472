-- queued | running -> failed, for some of the overdue jobs, and forget some of the expired ones.
-- Answers as the reaper's other steps do: no Celery messages, and whether more jobs are left.
local MAX_EXPIRED = 8 * MAX_JOBS_PER_CALL

local function due(name, most)
  return call('ZRANGEBYSCORE', key(name), '-inf', now, 'LIMIT', 0, most)
end

local overdue = due('deadlines', MAX_JOBS_PER_CALL)
for _, id in ipairs(overdue) do
  local job = fetch(id)
  if job then time_out(job) else call('ZREM', key('deadlines'), id) end
end

local expired = due('expiry', MAX_EXPIRED)
for _, entry in ipairs(expired) do
  local id, status, owner = entry:match('^(%S+) (%S+) (.*)$')
  index('ZREM', id, owner, status)
  call('ZREM', key('expiry'), entry)
  delete_keys(id)
  release_link(id)
end
local loose = call('SPOP', key('loose_links'), MAX_JOBS_PER_CALL)
for _, id in ipairs(loose) do drop_links(id) end
if #loose > 0 then note_erasure() end
local is_behind = #overdue == MAX_JOBS_PER_CALL or #expired == MAX_EXPIRED or #loose > 0
return {{}, is_behind and 1 or 0}
