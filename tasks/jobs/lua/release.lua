-- running -> queued, for attempts that a worker gives up.
-- Answers how many it still held, and the Celery messages to send.
local queue, worker, why, released = take(), take(), take(), 0
-- This worker is marked as full, so that others are told of these jobs.
call('ZREM', key('free', queue), worker)
while has_more() do
  local lease = take()
  local entry = call('HGET', key('running', worker), lease)
  local job = entry and running_job(worker, lease, entry)
  if job then
    requeue(job, why)
    released = released + 1
  end
end
return {released, messages_to_send()}
