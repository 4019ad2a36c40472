-- running -> queued, for some of the jobs of the workers whose leases have lapsed.
-- Answers the Celery messages to send, and whether more jobs are left.

-- Not `now`: Redis may have been away since this round began.
local until_ms, left = call('HGET', key('store'), 'watched_at') or 0, MAX_JOBS_PER_CALL

for _, worker in ipairs(call('ZRANGEBYSCORE', LEASES, '-inf', until_ms, 'LIMIT', 0, left)) do
  local queue, running = call('HGET', key('worker', worker), 'queue'), key('running', worker)
  if queue then
    call('ZADD', key('workers', queue), 'XX', 'LT', now - 1, worker)
    call('ZREM', key('free', queue), worker)
  end
  local held = call('HGETALL', running)
  local moved = math.min(left, #held / 2)
  for i = 1, 2 * moved, 2 do
    local job = running_job(worker, held[i], held[i + 1])
    if job then requeue(job, 'worker_lost') end
  end
  if call('EXISTS', running) == 0 then call('ZREM', LEASES, worker) end
  left = left - math.max(1, moved)
  if left == 0 then break end
end
return {messages_to_send(), left == 0 and 1 or 0}
