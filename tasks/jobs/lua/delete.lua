-- Cancel a job and erase everything of it. Answers whether there was one.
local job = fetch(take())
if not job then return 0 end
erase(job)
return 1
