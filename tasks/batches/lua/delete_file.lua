-- Erase a file, or an unfinished upload. If a batch is using it, answer that batch's id instead.
local id, uploader = take(), take()
local user = call('SMEMBERS', key('users', id))[1]
if user then return user end
erase_listed('file', id, call('HGET', key('file', id), 'owner') or uploader)
return nil
