-- What a reader of the database must know: the store's archive, the time, and which of these jobs
-- have been deleted.
-- flags: no-writes
local buried = {}
while has_more() do
  local id = take()
  if call('ZSCORE', key('tombstones'), 'job ' .. id) then buried[#buried + 1] = id end
end
return {call('HGET', key('archive'), 'id') or '', now, buried}
