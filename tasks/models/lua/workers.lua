-- Every known worker: its id, queue, report, jobs, last beat, and whether that was recent.
-- flags: no-writes
local workers = {}
for _, queue in ipairs(call('ZRANGE', key('models'), 0, -1)) do
  local members = call('ZRANGE', key('workers', queue), 0, -1, 'WITHSCORES')
  for i = 1, #members, 2 do
    local id = members[i]
    local worker = hash(key('worker', id), {'report', 'seen'})
    if worker.report and worker.seen then
      workers[#workers + 1] = {id, queue, worker.report, call('HLEN', key('running', id)),
        worker.seen, tonumber(members[i + 1]) >= now and 1 or 0}
    end
  end
end
return workers
