-- Whether any of these workers has taken a job over, and has not yet made a new token for it.
-- flags: no-writes
while has_more() do
  for _, entry in ipairs(call('HVALS', key('running', take()))) do
    local job = fetch(entry:match('^%S+'), {'status', 'attempts', 'tokens', 'tokens_before', 'cleared_in'})
    if job and job.attempts ~= '1' and job.tokens == job.tokens_before
        and job.cleared_in ~= job.attempts then
      return 1
    end
  end
end
return 0
