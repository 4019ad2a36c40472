-- queued | running -> cancelled.
local job = fetch(take())
if job and is_open(job) then finish(job, 'cancelled', 'cancelled') end
