-- Shared: whether processes are there.

-- An API process counts as live for this long after a heartbeat.
local API_LIVE_MS = 5000

-- Note that a process's idle subscription is open. Answers 0 if it is not, and 1 also where
-- subscribers may not be counted, since subscribing again would not help.
local function note_presence(process)
  if call('HEXISTS', key('present'), process) == 1 then return 1 end
  local subscribers = redis.pcall('PUBSUB', 'NUMSUB', key('present', process))[2]
  if subscribers == 0 then return 0 end
  if subscribers then call('HSET', key('present'), process, 'new') end
  return 1
end
