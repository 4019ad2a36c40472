-- One more piece of a long result. Readers see it only once `settle` has counted it.
local batch = held_batch()
if not batch then return nil end
local id, index = batch[take()], tonumber(take())
if index == 0 then drop_unsettled(id) end
if count_unsettled(id) ~= index then return nil end
call('RPUSH', key('chunks', id), take())
return 1
