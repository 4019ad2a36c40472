-- Put a model on the list, with its options. Answers why not, if not.
local name, options, model = take(), take(), take()
local is_bare, by_operator, most = take() == '1', take() == '1', tonumber(take())
if not by_operator and #live_supervisors() == 0 then return 'no_supervisor' end
local status, earlier = statuses()[name], call('HGET', key('added'), name)
if status and status:find('"is_configured":true', 1, true) then
  if not (is_bare and model == name) then return 'configured' end
elseif not earlier and call('HLEN', key('added')) >= most then
  return 'too_many'
elseif not (earlier and is_bare and cjson.decode(earlier).model == model) then
  call('HSET', key('added'), name, options)
end
give_order(name, 'add')
