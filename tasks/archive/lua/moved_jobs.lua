-- ended -> (nothing), for jobs that the database has now, with their links and images.
local new, old = unpack(archive.FILTERS)
if call('EXISTS', new) == 1 then call('RENAMENX', new, old) end

local function remember_key(job)
  if call('EXISTS', new) == 0 then
    call('SETBIT', new, string.format('%d', archive.FILTER_BITS - 1), 0)
    call('PEXPIRE', new, 60000)
  end
  for _, bit in ipairs(archive.bits_of(job.idempotency)) do call('SETBIT', new, bit, 1) end
  call('PEXPIREAT', new, job.expires, 'GT')
end

for id in take():gmatch('%S+') do
  local job = fetch(id, {'status', 'owner', 'reserved', 'idempotency', 'follows', 'expires'})
  if job and not is_open(job) then
    if job.idempotency then remember_key(job) end
    -- Its link and images count in the database now, also where other jobs keep them here.
    if job.reserved then
      free_storage(job.owner, key('link', id))
      for digest in (call('GET', key('holds', id)) or ''):gmatch('(%x+):%d+') do
        free_storage(job.owner, key('image', job.owner, digest))
      end
    end
    discard(job)
  end
end
archive.note_storage()
