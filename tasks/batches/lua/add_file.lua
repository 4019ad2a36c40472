-- An upload's chunks become a file.
local id, owner, name, purpose, bytes, chunks = take(), take(), take(), take(), take(), take()
local expires = now + take()
if call('LLEN', key('chunks', id)) ~= tonumber(chunks) then return {'gone'} end
if call('EXISTS', key('file', id)) == 0 then
  add_file(id, owner, name, purpose, bytes, chunks)
  call('HSET', key('file', id), 'expires', expires)
  expire('file', id, expires)
end
return {'stored'}
