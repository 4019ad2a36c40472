-- Mark an empty store with its format. Answers the format that the store has.
even_when_full()
redis.call('HSETNX', key('store'), 'format', FORMAT)
redis.call('HSETNX', key('counters'), 'since', now)
for _, record in ipairs(redis.call('HVALS', key('keys'))) do set_quota(record) end
return redis.call('HGET', key('store'), 'format')
