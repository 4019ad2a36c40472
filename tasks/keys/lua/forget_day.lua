-- Delete a past day's usage, if the archive has all of it: the same counts, with the same sum.
local day, since, archived = take(), take(), tonumber(take())
if day + 0 >= today() + 0 or call('HGET', key('usage_days'), day) ~= since then return end
for _, count in ipairs(call('HVALS', key('daily_usage', day))) do archived = archived - count end
if archived ~= 0 then return end
call('UNLINK', key('daily_usage', day))
call('HDEL', key('usage_days'), day)
