-- The newest jobs of some statuses before a given id, with what filters ask (nil once expired).
-- flags: no-writes
local scope, before, limit, ids = take(), take(), tonumber(take()), {}
while has_more() do
  local name = key('index', scope, take())
  for _, id in ipairs(call('ZREVRANGEBYLEX', name, before, '-', 'LIMIT', 0, limit)) do
    ids[#ids + 1] = id
  end
end
table.sort(ids, function(a, b) return a > b end)
local found = {}
for i = 1, math.min(limit, #ids) do
  found[i] = {ids[i], unpack(call('HMGET', JOB .. ids[i], 'model', 'priority', 'metadata'))}
end
return found
