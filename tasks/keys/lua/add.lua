-- Store an API key under its digest. Answers 0 when a key that is in use has its name.
even_when_full()
local digest, name, record = take(), take(), take()
redis.call('HSETNX', key('key_names'), name, digest)
if redis.call('HGET', key('key_names'), name) ~= digest then return 0 end
redis.call('HSET', key('keys'), digest, record)
set_quota(record)
redis.call('HINCRBY', key('store'), 'keys_version', 1)
return 1
