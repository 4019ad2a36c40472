-- Answers those of these jobs, links or files that Redis has. With `whole`, a file that has moved
-- does not count.
-- flags: no-writes
local kind, whole, found = take(), take() == '1', {}
while has_more() do
  local id = take()
  local name = key(kind, id)
  if call('EXISTS', name) == 1 and not (whole and call('HGET', name, 'is_archived')) then
    found[#found + 1] = id
  end
end
return found
