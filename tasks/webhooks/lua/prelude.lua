-- Shared: webhooks. A receiver is a key's host and port, as "OWNER HOST".

-- The tries under way for a receiver's key, and for the receiver, by when they are given up.
local function tries_of(receiver)
  return {key('delivering', receiver:match('^%S*')), key('delivering', receiver)}
end
