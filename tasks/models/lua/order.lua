-- Tell the supervisors to 'load', 'unload' or 'remove' a model.
local name, verb = take(), take()
if verb ~= 'load' then call('HDEL', key('keep_alive'), name) end
if verb == 'remove' then call('HDEL', key('added'), name) end
if statuses()[name] then give_order(name, verb) else call('HDEL', key('orders'), name) end
