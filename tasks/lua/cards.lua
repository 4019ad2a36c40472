-- Every card: its key, name, order, when it last had a worker, and how many it has now.
local cards = {}
for _, id in ipairs(redis.call('ZRANGE', key('cards'), 0, -1)) do
  local card = hash(key('card', id), {'name', 'order', 'seen'})
  if card.name then
    cards[#cards + 1] = {id, card.name, card.order or 0, card.seen, #live_workers(id)}
  end
end
return cards
