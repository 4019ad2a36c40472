-- A page of a conversation's links, from a job's own back: what each follows, and its items.
-- flags: no-writes
local MOST_LINKS, MOST_BYTES = 500, 1024 * 1024
local id, page, bytes = take(), {}, 0
while id ~= '' and #page < MOST_LINKS and bytes < MOST_BYTES do
  local link = hash(key('link', id), {'follows', 'items'})
  if not link.items then break end
  page[#page + 1] = {link.follows, link.items}
  id, bytes = link.follows, bytes + #link.items
end
return page
