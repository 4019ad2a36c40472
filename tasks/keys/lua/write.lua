-- Store a new, changed or revoked API key under its digest. Answers 0 if any key has changed since
-- the caller read them. A revoked one is kept, so that revoking never opens the API.
local version, digest, record, id = take(), take(), take(), take()
local max_storage, tokens_per_day = take(), take()
local store, usage = hash(key('store'), {'secret', 'keys_version'}), key('usage', id)
if version ~= (store.secret or ''):sub(1, 8) .. (store.keys_version or 0) then return 0 end
call('HSET', key('keys'), digest, record)
-- Storage that was ever counted stays so, which keeps the account right for the next quota.
if max_storage ~= '' or quota_of(id) then
  call('HSET', usage, 'max_storage', max_storage ~= '' and max_storage or '9e15')
end
call('HSET', usage, 'tokens_per_day', tokens_per_day)
call('HINCRBY', key('store'), 'keys_version', 1)
return 1
