-- An upload's chunks become a file.
even_when_full()
local id, owner, name, purpose, bytes, chunks = take(), take(), take(), take(), take(), take()
local expires = now + take()
if redis.call('LLEN', key('chunks', id)) ~= tonumber(chunks) then return {'gone'} end
if redis.call('EXISTS', key('file', id)) == 0 then
  add_file(id, owner, name, purpose, bytes, chunks)
  redis.call('HSET', key('file', id), 'expires', expires)
  expire('file', id, expires)
end
return {'stored'}
