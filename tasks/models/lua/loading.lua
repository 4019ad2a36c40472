-- A worker is loading a model, and will say so again within this time, or is not if that is 0.
local entry, ms = take() .. ' ' .. take(), tonumber(take())
if ms > 0 then call('ZADD', key('loading'), now + ms, entry)
else call('ZREM', key('loading'), entry) end
