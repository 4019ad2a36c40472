-- Choose the model of the requests that name none, or with '' undo the choice. The chooser is
-- 'admin' or 'config', and a config undoes only a config's choice.
local name, chooser = take(), take()
if name ~= '' or chooser == 'admin' or call('HGET', key('store'), 'default_by') == chooser then
  call('HSET', key('store'), 'default_model', name, 'default_by', chooser)
end
