-- For each of many jobs: its status, its place in the queue, its number of tokens, and whether it
-- waits although its model has workers, because none of those meets it.
-- flags: no-writes
local found = {}
while has_more() do
  local job = fetch(take(), PLACE)
  local offers = job and job.status == 'queued' and live_offers(job.queue) or {}
  local is_unmet = #offers > 0 and not first_to_meet(offers, job)
  found[#found + 1] = job and {job.status, position_of(job), job.tokens, is_unmet and 1 or 0} or {}
end
return found
