-- Give a retry the jobs of a call that was waiting in an API process when that died.
-- Answers their ids, or nothing. Jobs that were cancelled, have failed or are gone are passed over.
local name, own = key('calls', take()), take()

local function subscribers(process)
  return redis.pcall('PUBSUB', 'NUMSUB', key('present', process))[2] or 0
end

-- A closed subscription tells at once, but only where the caller's own is open.
local function is_dead(process)
  return not call('ZSCORE', key('apis'), process) or (subscribers(process) == 0 and subscribers(own) > 0)
end

local function can_answer(ids)
  for id in ids:gmatch('%S+') do
    local status = call('HGET', key('job', id), 'status')
    if not status or status == 'cancelled' or status == 'failed' then return false end
  end
  return true
end

local notes = call('HGETALL', name)
for i = 1, #notes, 2 do
  local ids, process = notes[i], notes[i + 1]
  if process ~= own and is_dead(process) and can_answer(ids) then
    call('HSET', name, ids, own)
    return ids
  end
end
return false
