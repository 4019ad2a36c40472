-- Jobs, each as one consistent picture: the fields asked for, its text, its place in the queue, and
-- what it needs that no live worker offers. It may answer fewer jobs than it was asked for.
-- flags: no-writes
local MAX_BYTES, MAX_INLINE_BYTES = 2^20, 2^18
local fields, found, bytes = {}, {}, 0
for i = 1, tonumber(take()) do fields[i] = take() end
local STATUS = 1

-- A model that a supervisor loads on demand is judged by what it offered when it was last loaded.
local function unmet_by(offers, job)
  if first_to_meet(offers, job) then return {} end
  local status = statuses()[is_served(job.queue)]
  if status and #offers == 0 then offers = known_offers(job.queue) end
  local unmet = {context_needed(job), job.needs, status or ''}
  for _, offer in ipairs(offers) do unmet[#unmet + 1] = offer.text end
  return unmet
end

local function get(id)
  local values = call('HMGET', JOB .. id, 'status', unpack(fields))
  if not values[STATUS] then return {} end
  -- These never change, and a large one is read far sooner by a plain command.
  local size = call('HSTRLEN', JOB .. id, 'request') + call('HSTRLEN', JOB .. id, 'view')
  local large = size > MAX_INLINE_BYTES and {} or call('HMGET', JOB .. id, 'request', 'view')
  local text = call('GET', TEXT .. id) or ''
  bytes = bytes + #text + #(large[1] or '') + #(large[2] or '')
  if values[STATUS] ~= 'queued' then return {values, large, text, 0, {}} end
  local job = fetch(id, PLACE)
  return {values, large, text, position_of(job), unmet_by(live_offers(job.queue), job)}
end

while has_more() and bytes < MAX_BYTES do found[#found + 1] = get(take()) end
return found
