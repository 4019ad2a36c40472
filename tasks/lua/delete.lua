-- Cancel a job and erase everything of it. Answers whether there was one.
even_when_full()
local job = fetch(take())
if not job then return 0 end
if is_open(job) then finish(job, 'cancelled', 'cancelled') end
index('ZREM', job.id, job.owner, job.status)
redis.call('ZREM', key('expiry'), table.concat({job.id, job.status, job.owner}, ' '))
redis.call('DEL', unpack(keys_of(job)))
return 1
