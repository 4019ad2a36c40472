-- Shared: what the supervisors, which load models on demand, report of them and are told to do.

local STATE_RANKS = {failed = 1, unloaded = 2, downloading = 3, loading = 4, loaded = 5}

local function state_of(status)
  return status:match('^%a+')
end

local function live_supervisors()
  return call('ZRANGEBYSCORE', key('supervisors'), NOW, '+inf')
end

-- Each supervised model's status, by its name. If several supervisors report one, the best counts.
local function statuses()
  if memo.statuses then return memo.statuses end
  local best = {}
  for _, id in ipairs(live_supervisors()) do
    local fields = call('HGETALL', key('supervisor', id))
    for i = 1, #fields, 2 do
      local name, status = fields[i], fields[i + 1]
      if not best[name] or STATE_RANKS[state_of(status)] > STATE_RANKS[state_of(best[name])] then
        best[name] = status
      end
    end
  end
  memo.statuses = best
  return best
end

-- Only a model's last order is kept. Its number is the time, raised if need be above the previous
-- order's.
local function give_order(name, verb)
  local before = tonumber((call('HGET', key('orders'), name) or '0'):match('^%d+'))
  call('HSET', key('orders'), name, string.format('%d %s', math.max(now, before + 1), verb))
end

local function others_statuses(me, name)
  local found = {}
  for _, id in ipairs(live_supervisors()) do
    if id ~= me then found[#found + 1] = call('HGET', key('supervisor', id), name) or nil end
  end
  return found
end
