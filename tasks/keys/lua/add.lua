-- Store an API key under its digest. Answers 0 when a key that is in use has its name.
local digest, name, record, id, max_storage = take(), take(), take(), take(), take()
call('HSETNX', key('key_names'), name, digest)
if call('HGET', key('key_names'), name) ~= digest then return 0 end
call('HSET', key('keys'), digest, record)
if max_storage ~= '' then call('HSET', key('usage', id), 'max_storage', max_storage) end
call('HINCRBY', key('store'), 'keys_version', 1)
return 1
