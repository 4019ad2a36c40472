-- Note how far a worker is with its jobs' prompts, and tell their readers to look.
while has_more() do
  local id, lease, progress = take(), take(), take()
  local job = fetch(id, {'status', 'lease', 'tokens', 'tokens_before'})
  if is_held_by(job, lease) and job.tokens == job.tokens_before then
    -- It holds until the job's next token, which so need not spend a call on removing it.
    call('HSET', key('job', id), 'prompt_progress', progress .. ' ' .. job.tokens)
    announce(id)
  end
end
