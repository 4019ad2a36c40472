-- One more chunk of an upload. Those of an upload that is abandoned expire.
-- flags: none
local ABANDONED_MS = 10 * 60 * 1000
local name, index, data, owner = key('chunks', take()), tonumber(take()), take(), take()
local stored = call('LLEN', name)
if stored < index then return {'gone'} end
if stored == index then
  local bytes = #data + (index == 0 and RECORD_BYTES or 0)
  local refusal = refuse_storage(owner, bytes)
  if refusal then return refusal end
  charge_storage(owner, name, bytes)
  call('RPUSH', name, data)
  call('PEXPIRE', name, ABANDONED_MS)
end
return {'stored'}
