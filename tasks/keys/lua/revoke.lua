-- Free a key's name and store it as revoked. It is kept, so that revoking never opens the API.
local digest, name, record = take(), take(), take()
if call('HGET', key('key_names'), name) ~= digest then return end
call('HDEL', key('key_names'), name)
call('HSET', key('keys'), digest, record)
call('HINCRBY', key('store'), 'keys_version', 1)
