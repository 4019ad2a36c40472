-- Where a job stands, and the entries that hold a stretch of its log, as one JSON array of each
-- entry's number and then its content.
-- flags: no-writes
local job = fetch(take(), {'prompt_progress', unpack(PLACE)})
if not job then return nil end
local first, limit, parts, reached = tonumber(take()), tonumber(take()), {}, 0
local log_key, last = key('log', job.id), first + limit - 1

local function add(entries)
  for _, entry in ipairs(entries) do
    reached = entry[1]:sub(3)
    parts[#parts + 1] = reached
    parts[#parts + 1] = entry[2][2]
  end
end

if limit > 0 then
  add(call('XRANGE', log_key, string.format('0-%d', first), string.format('0-%d', last)))
  -- An entry has the number of its last event, so the stretch may end inside the next one.
  if tonumber(reached) < math.min(last, tonumber(job.tokens)) then
    add(call('XRANGE', log_key, string.format('0-%d', last + 1), '+', 'COUNT', 1))
  end
end
return {job.status, position_of(job), job.tokens, job.owner, '[' .. table.concat(parts, ',') .. ']',
  job.prompt_progress or ''}
