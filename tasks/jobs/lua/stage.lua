-- Store a piece of a prompt's logprobs, which are too large for one write. They become the job's
-- with its first token. A piece that does not follow on is dropped, and append.lua then notices.
local KEPT_MS = 3600000
local id, lease, offset, piece = take(), take(), tonumber(take()), take()
-- A call that timed out may still arrive after that token.
local job = fetch(id, {'status', 'lease', 'tokens'})
if not is_held_by(job, lease) or job.tokens ~= '0' then return end
local staged = key('scores', id)
if offset == 0 then call('DEL', staged) end
if call('STRLEN', staged) == offset then call('APPEND', staged, piece) end
call('PEXPIRE', staged, KEPT_MS)
