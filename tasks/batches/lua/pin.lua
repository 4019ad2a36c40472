-- Fix the model of the lines that name none, unless that has been done. Answers which it is.
local batch = held_batch()
if not batch then return nil end
call('HSETNX', batch.key, 'default_model', take())
return call('HGET', batch.key, 'default_model')
