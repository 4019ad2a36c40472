-- Store embedding jobs' next vectors; running -> completed | failed with a job's last ones.
-- They are fields of the job's own hash, so whatever deletes or expires a job takes them too.
-- Answers, for each job: 'stored' if its attempt goes on, 'over', or 'no_room'.

local function add()
  local id, lease, after, size = take(), take(), tonumber(take()), tonumber(take())
  local reason, problem = take(), take()
  local base, name = taken, key('job', id)
  taken = taken + size

  local job = fetch(id)
  if not is_held_by(job, lease) then return 'over' end
  local stored = tonumber(call('HGET', name, 'vectors')) or 0
  -- Redis has lost its last writes, so another attempt must make them again.
  if after > stored then
    requeue(job, 'released')
    return 'over'
  end
  -- Short inputs make long vectors, so the jobs that wait could fill Redis many times over.
  if stored == 0 and size > 0 and lacks_room(0) then return 'no_room' end
  if after + size > stored then
    for number = stored + 1, after + size do
      call('HSET', name, 'vector:' .. number, ARGV[base + number - after])
    end
    call('HSET', name, 'vectors', after + size, 'cleared_in', job.attempts)
    if job.cleared_in ~= job.attempts then call('HSET', name, 'turn_at', NOW) end
    if stored == 0 then count('prompt_tokens', job.model, tonumber(job.prompt_tokens)) end
  end

  if reason == 'error' then finish(job, 'failed', reason, problem)
  elseif reason ~= '' then finish(job, 'completed', reason)
  elseif is_overdue(job) then time_out(job)
  else return 'stored' end
  return 'over'
end

local answers = {}
while has_more() do answers[#answers + 1] = add() end
return answers
