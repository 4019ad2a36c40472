-- Shorten the retention of jobs, which may then move to the archive. One that has ended longer ago
-- than that expires now.
local retention = tonumber(take())
while has_more() do
  local job = fetch(take())
  if job and retention < tonumber(job.retention) then
    call('HSET', key('job', job.id), 'retention', retention)
    call('HDEL', key('job', job.id), 'stays')
    if not is_open(job) then
      local expires = call('HGET', key('job', job.id), 'finished') + retention
      call('HSET', key('job', job.id), 'expires', expires)
      expire_at(job, expires)
      archive.await('job', job.id)
    end
  end
end
