-- queued -> (nothing), for all of one request's jobs or none: they will be submitted again.
-- If one has begun, all stay, unless another is lost or they must go. Answers whether they went.
local must_go, jobs, has_begun = take() == '1', {}, false
while has_more() do
  local job = fetch(take())
  jobs[#jobs + 1] = job
  has_begun = has_begun or (job and (job.status ~= 'queued' or job.tokens ~= '0'))
end
if has_begun and #jobs == #ARGV - 2 and not must_go then return 0 end
for _, job in ipairs(jobs) do
  if is_open(job) then count('jobs_withdrawn', job.model, 1) end
  discard(job)
  announce(job.id)
end
return 1
