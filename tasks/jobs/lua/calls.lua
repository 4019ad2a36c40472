-- Notes of the calls whose clients wait: under a request's digest, each call's jobs and API process.
-- Only a dead process's note is taken over, and by one retry. So two calls never get the same
-- sample, though their bodies are the same.

local function note_call(request, ids)
  local NOTE_SECONDS = 24 * 3600
  call('HSET', key('calls', request.call), ids, request.process)
  call('EXPIRE', key('calls', request.call), NOTE_SECONDS)
end

-- Give a retry the jobs of a call that was waiting in an API process when that died. Answers the
-- outcome of its submit, or nothing.
local function rejoin(request)
  local function subscribers(process)
    return redis.pcall('PUBSUB', 'NUMSUB', key('present', process))[2] or 0
  end

  -- A closed subscription tells at once, but only where the caller's own is open.
  local function is_dead(process)
    return not call('ZSCORE', key('apis'), process)
      or (subscribers(process) == 0 and subscribers(request.process) > 0)
  end

  -- After an outage of Redis, every process seems dead until its next heartbeat. The reaper notes
  -- an outage in its first round.
  local function is_just_back()
    local SETTLE_MS, ROUND_DUE_MS = 3000, 1500
    local store = hash(key('store'), {'back_at', 'watched_at'})
    return math.abs(now - (store.back_at or 0)) < SETTLE_MS
      or math.abs(now - (store.watched_at or now)) > ROUND_DUE_MS
  end

  local function can_answer(ids)
    for id in ids:gmatch('%S+') do
      local job = hash(key('job', id), {'status', 'queue'})
      if job.queue ~= request.queue or job.status == 'cancelled' or job.status == 'failed' then
        return false
      end
    end
    return true
  end

  local notes = call('HGETALL', key('calls', request.call))
  for i = 1, #notes, 2 do
    local ids, process = notes[i], notes[i + 1]
    if process ~= request.process and is_dead(process) and can_answer(ids) then
      if is_just_back() then return {'in_doubt', 'Redis has only just come back'} end
      note_call(request, ids)
      return {'repeat', ids}
    end
  end
end
