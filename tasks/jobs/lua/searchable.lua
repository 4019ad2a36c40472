-- The request, metadata and text of as many of these jobs as fit in one answer. A part that is too
-- long to search comes as ''.
-- flags: no-writes
local MAX_PART_BYTES, MAX_ANSWER_BYTES = 2 ^ 20, 2 ^ 19
local found, bytes = {}, 0

local function part(length, read, ...)
  local size = call(length, ...)
  if size == 0 or size > MAX_PART_BYTES then return '' end
  bytes = bytes + size
  return call(read, ...)
end

while has_more() do
  local id = take()
  found[#found + 1] = {
    part('HSTRLEN', 'HGET', key('job', id), 'request'),
    part('HSTRLEN', 'HGET', key('job', id), 'metadata'),
    part('STRLEN', 'GET', key('text', id)),
  }
  if bytes > MAX_ANSWER_BYTES then break end
end
return found
