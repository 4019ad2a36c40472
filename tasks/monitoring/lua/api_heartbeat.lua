-- An API process's heartbeat: its open streams, and its refusals since it started.
-- Only the rise since its last report is counted, so a report may be sent twice.
-- Answers whether its presence is stored.
local KEEP_MS = 24 * 3600 * 1000
local api, readers = take(), take()
local own = key('api', api)
call('HSET', own, 'readers', readers)
while has_more() do
  local refusal, total = take(), take()
  local rise = total - (call('HGET', own, refusal) or 0)
  if rise > 0 then
    call('HSET', own, refusal, total)
    count('refusals', refusal, rise)
  end
end
call('PEXPIRE', own, KEEP_MS)
call('ZADD', key('apis'), now, api)
call('ZREMRANGEBYSCORE', key('apis'), '-inf', now - API_LIVE_MS)
return note_presence(api)
