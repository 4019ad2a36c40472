-- Note the options and files that names have been published with. While those stay as they are, a
-- supervisor that starts need not load the model to publish it.
local stamp = take()
while has_more() do call('HSET', key('stamps'), take(), stamp) end
