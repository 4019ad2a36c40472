-- The bytes that a key with a quota keeps.
return storage_used(take())
