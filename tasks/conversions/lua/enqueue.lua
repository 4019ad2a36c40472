-- queued | running -> queued, for open jobs, in the named queue or with '' each in its own.
local queue = take()
while has_more() do
  local job = fetch(take())
  if job and job.status == 'running' and queue == '' then
    requeue(job, 'released')
  elseif job and job.status == 'queued' then
    remove_waiting(job)
    job.queue = queue == '' and job.queue or queue
    call('HSET', JOB .. job.id, 'queue', job.queue)
    add_waiting(job)
  end
end
