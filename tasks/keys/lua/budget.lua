-- A key's budget or '', the tokens that it has used today and has reserved, and the day.
-- flags: no-writes
local budget = budget_of(take())
return {budget.most or '', budget.used, budget.reserved, today() + 0}
