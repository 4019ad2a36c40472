-- Note that a worker is loading a model. The note lapses after the given time unless it is
-- repeated, and a time of 0 removes it.
local entry, ms = take() .. ' ' .. take(), tonumber(take())
if ms > 0 then call('ZADD', key('loading'), now + ms, entry)
else call('ZREM', key('loading'), entry) end
