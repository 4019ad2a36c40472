-- Take away the tombstones that have been acted on, and note what each key has in the database.
for _ = 1, tonumber(take()) do
  local name, number = take(), tonumber(take())
  if tonumber(call('ZSCORE', key('tombstones'), name)) == number then
    call('ZREM', key('tombstones'), name)
  end
end
archive.note_storage()
