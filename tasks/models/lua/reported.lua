-- What the live supervisors report: for each model, the supervisor, the name and the status.
-- flags: no-writes
local rows = {}
for _, id in ipairs(live_supervisors()) do
  local fields = call('HGETALL', key('supervisor', id))
  for i = 1, #fields, 2 do rows[#rows + 1] = {id, fields[i], fields[i + 1]} end
end
return rows
