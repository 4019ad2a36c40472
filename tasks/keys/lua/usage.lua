-- Shared: the one account of the tokens that keys use. `daily_usage:DAY` has them by key and model.
-- `usage:OWNER` has a key's totals, its budget, its tokens of today, and what its open jobs have
-- reserved. A day is a number of days since 1970, in UTC.

local function today()
  return string.format('%d', math.floor(now / 86400000))
end

-- It is read once a call. Whoever changes it sets `is_changed`.
local function budget_of(owner)
  local known = within(memo, 'budgets')
  if not known[owner] then
    local most, day, used, reserved = unpack(call('HMGET', key('usage', owner),
      'tokens_per_day', 'day', 'day_tokens', 'reserved_tokens'))
    known[owner] = {most = tonumber(most), used = day == today() and tonumber(used) or 0,
      reserved = tonumber(reserved) or 0}
  end
  return known[owner]
end

-- What a key may still reserve. With no budget there is no end to it.
local function tokens_left(owner)
  local budget = owner ~= '' and budget_of(owner)
  return budget and budget.most and budget.most - budget.used - budget.reserved or math.huge
end

local function reserve_tokens(owner, tokens)
  local budget = budget_of(owner)
  budget.reserved, budget.is_changed = budget.reserved + tokens, true
end

-- Count a job's tokens as it ends, in place of what it had reserved. `jobs` is 0 if it was withdrawn.
local function count_usage(job, jobs)
  local prompt = job.attempts ~= '0' and job.prompt_tokens + 0 or 0
  local budget = budget_of(job.owner)
  budget.used, budget.is_changed = budget.used + prompt + job.tokens, true
  if job.budgeted then budget.reserved = budget.reserved - job.prompt_tokens - job.budgeted end
  local total, daily = key('usage', job.owner), key('daily_usage', today())
  local whose = ' ' .. job.owner .. ' ' .. job.model
  for name, amount in pairs({jobs = jobs, prompt_tokens = prompt, cached_tokens = job.cached,
      completion_tokens = job.tokens}) do
    add_to(daily, name .. whose, amount)
    if name ~= 'cached_tokens' then add_to(total, name, amount) end
  end
  memo.has_usage = true
end

table.insert(at_end, function()
  for owner, budget in pairs(memo.budgets or {}) do
    if budget.is_changed then
      call('HSET', key('usage', owner), 'day', today(), 'day_tokens', string.format('%d', budget.used),
        'reserved_tokens', string.format('%d', budget.reserved))
    end
  end
  -- When a day's counts began tells them from any that Redis had for that day before.
  if memo.has_usage then call('HSETNX', key('usage_days'), today(), NOW) end
end)
