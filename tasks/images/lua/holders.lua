-- Shared: an image lives while a job holds it. `holds:JOB` has the job's owner and digests, and
-- lasts as long as the job, or as its link if it has one.

-- Answers the digests that must be staged before this request is stored, and the bytes of all the
-- images that are new to its key.
local function survey_images(request)
  local missing, bytes, seen = {}, 0, {}
  for _, job in ipairs(request) do
    for digest, size in job.images:gmatch('(%x+):(%d+)') do
      if not seen[digest] and call('EXISTS', key('image', request.owner, digest)) == 0 then
        local staged = key('unsubmitted', request[1].id, digest)
        local pieces = call('HGET', staged, 'pieces')
        if not pieces or call('HLEN', staged) ~= pieces + 4 then missing[#missing + 1] = digest end
        bytes = bytes + size + RECORD_BYTES
      end
      seen[digest] = true
    end
  end
  return missing, bytes
end

local function hold_images(job, first_id)
  for digest, size in job.images:gmatch('(%x+):(%d+)') do
    local name = key('image', job.owner, digest)
    if call('EXISTS', name) == 0 then
      call('RENAME', key('unsubmitted', first_id, digest), name)
      call('PERSIST', name)
      charge_storage(job.owner, name, size + RECORD_BYTES)
    end
    call('HINCRBY', name, 'holders', 1)
  end
  call('SET', key('holds', job.id), job.owner .. ' ' .. job.images)
end

local function release_images(id)
  local held = call('GET', key('holds', id))
  if not held or call('EXISTS', key('link', id)) == 1 then return end
  call('DEL', key('holds', id))
  local owner, images = held:match('^(.*) (%S+)$')
  for digest in images:gmatch('(%x+):%d+') do
    local name = key('image', owner, digest)
    if call('HINCRBY', name, 'holders', -1) <= 0 then
      free_storage(owner, name)
      call('UNLINK', name)
    end
  end
end
