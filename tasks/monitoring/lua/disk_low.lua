-- Have new work refused for so many milliseconds, or with 0 accepted again.
local ms = take()
if ms == '0' then call('DEL', key('disk_low'))
else call('SET', key('disk_low'), 1, 'PX', ms) end
