-- Note which archive the store uses, unless it uses another. Answers the id of the one that it uses.
local id, url = take(), take()
local known = hash(key('archive'), {'id', 'url'})
-- `job` and `file` are where due.lua goes on listing what was complete before.
if not known.id then call('HSET', key('archive'), 'id', id, 'job', '0', 'file', '0') end
if (known.id or id) == id and known.url ~= url then call('HSET', key('archive'), 'url', url) end
return known.id or id
