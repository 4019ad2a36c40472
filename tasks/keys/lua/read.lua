-- The API keys and the secret that signs job tokens, unless the caller has this version of them.
-- flags: no-writes
local store = hash(key('store'), {'secret', 'keys_version'})
if not store.secret then return {} end
local version = store.secret:sub(1, 8) .. (store.keys_version or 0)
if version == take() then return nil end
return {version, store.secret, call('HVALS', key('keys'))}
