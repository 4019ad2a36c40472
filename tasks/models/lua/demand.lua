-- For a supervisor: the added models, the orders, and for each name that it asks about:
-- its waiting and running jobs, when the last ended, a request's keep-alive, its stamp if it is
-- published, whether another supervisor has given it memory, and whether its first waiting job
-- needs more than it offers.
-- flags: no-writes
local MAX_JOBS_LOOKED_AT = 50
local me, rows, by_name = take(), {}, {}
while has_more() do
  local name, is_elsewhere = take(), 0
  for _, status in ipairs(others_statuses(me, name)) do
    if status:find('"is_placed":true', 1, true) then is_elsewhere = 1 end
  end
  by_name[name] = {0, 0, 0, call('HGET', key('keep_alive'), name) or '', '', is_elsewhere, 0}
  rows[#rows + 1] = by_name[name]
end

-- A job that needs more than the model offers must not have it loaded over and over.
local function count_runnable(queue)
  local size = call('ZCARD', key('waiting', queue))
  if size > MAX_JOBS_LOOKED_AT or #known_offers(queue) == 0 then return size end
  for _, id in ipairs(call('ZRANGE', key('waiting', queue), 0, -1)) do
    local job = fetch(id, PLACE)
    if job and first_to_meet(known_offers(queue), job) then return size end
  end
  return 0
end

local function is_outgrown(queue)
  local first = call('ZRANGE', key('waiting', queue), 0, 0)[1]
  local job = first and fetch(first, PLACE)
  return job and #known_offers(queue) > 0 and not first_to_meet(known_offers(queue), job)
end

local used = call('ZRANGE', key('models'), 0, -1, 'WITHSCORES')
for i = 1, #used, 2 do
  local queue = used[i]
  local name = is_served(queue)
  local row = name and by_name[name]
  if row then
    row[1], row[3] = row[1] + count_runnable(queue), math.max(row[3], tonumber(used[i + 1]))
    for _, id in ipairs(call('ZRANGE', key('workers', queue), 0, -1)) do
      row[2] = row[2] + call('HLEN', key('running', id))
    end
    if is_outgrown(queue) then row[7] = 1 end
    row[5] = call('HGET', key('stamps'), name) or ''
  end
end
return {call('HGETALL', key('added')), call('HGETALL', key('orders')), rows}
