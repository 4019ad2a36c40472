-- Make one slice of a conversion's changes, if the caller has the lock or can take it.
-- Each change is its number of words, and then a command. Answers whether they were made.
local LOCK_MS = 5000
local holder, lock = take(), key('conversion_lock')
if (call('GET', lock) or holder) ~= holder then return 0 end
call('SET', lock, holder, 'PX', LOCK_MS)
while has_more() do
  local words = tonumber(take())
  call(unpack(ARGV, taken + 1, taken + words))
  taken = taken + words
end
return 1
