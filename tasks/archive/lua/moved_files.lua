-- Drop the content of files that the database has now. One empty chunk stays in its place, under
-- whose name and expiry the file still counts for its key's quota.
while has_more() do
  local id = take()
  local expires = call('PEXPIRETIME', key('file', id))
  if expires ~= -2 then
    call('HSET', key('file', id), 'is_archived', 1)
    call('UNLINK', key('chunks', id))
    call('RPUSH', key('chunks', id), '')
    if expires > 0 then call('PEXPIREAT', key('chunks', id), string.format('%d', expires)) end
    note_erasure()
  end
  archive.forget('file', id)
end
