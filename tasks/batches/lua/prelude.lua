-- Shared: files and batches. A thing's kind is 'file' or 'batch'.

-- What a line's result is charged from its batch's start. One that is an error takes about this.
local RESERVED_LINE_BYTES = 512

-- The Redis key under whose name a thing's bytes are charged.
local function charged_as(kind, id)
  return key(kind == 'file' and 'chunks' or kind, id)
end

local function catalogue(verb, kind, id, owner)
  for _, scope in ipairs(owner == '' and {'*'} or {'*', owner}) do
    if verb == 'ZADD' then call(verb, key('catalogue', kind, scope), 0, id)
    else call(verb, key('catalogue', kind, scope), id) end
  end
end

local function expiry_entry(kind, id)
  return table.concat({kind, id, call('HGET', key(kind, id), 'owner')}, ' ')
end

local function expire(kind, id, at)
  call('ZADD', key('catalogue', 'expiry'), at, expiry_entry(kind, id))
  look_again(call('HGET', key(kind, id), 'owner'), charged_as(kind, id), at)
  call('PEXPIREAT', key('chunks', id), at)
  call('PEXPIREAT', key(kind, id), at)
  if kind == 'file' then archive.await(kind, id) end
end

local function erase_listed(kind, id, owner)
  catalogue('ZREM', kind, id, owner)
  call('ZREM', key('catalogue', 'expiry'), table.concat({kind, id, owner}, ' '))
  free_storage(owner, charged_as(kind, id))
  call('UNLINK', key(kind, id), key('chunks', id))
  if kind == 'file' then
    archive.forget(kind, id)
    archive.bury(kind, id)
  end
  note_erasure()
end

local function add_file(id, owner, name, purpose, bytes, chunks)
  call('HSET', key('file', id), 'owner', owner, 'name', name, 'purpose', purpose,
    'bytes', bytes, 'chunks', chunks, 'created', now)
  catalogue('ZADD', 'file', id, owner)
end

-- A file neither expires nor can be deleted while a batch reads or writes it.
local function use_file(id, batch)
  call('SADD', key('users', id), batch)
  call('PERSIST', key('file', id))
  call('PERSIST', key('chunks', id))
  call('ZREM', key('catalogue', 'expiry'), expiry_entry('file', id))
end

-- The chunks beyond those that a file counts are the pieces of a result that is being written.
local function count_unsettled(id)
  local counted = call('HGET', key('file', id), 'chunks') or 0
  return call('LLEN', key('chunks', id)) - counted
end

local function drop_unsettled(id)
  local count = count_unsettled(id)
  if count > 0 then call('LTRIM', key('chunks', id), 0, -count - 1) end
end

local function fetch_batch(id)
  local batch = hash(key('batch', id), {
    'status', 'owner', 'lease', 'input', 'output', 'error', 'retention', 'deadline', 'paused',
    'overdue', 'line', 'total', 'idempotency', 'table', 'earlier',
  })
  batch.id, batch.key = id, key('batch', id)
  return batch.status and batch or nil
end

-- Open batches, by when their lease lapses.
local FEEDING = key('feeding')

local function move_batch(batch, status)
  call('HSET', batch.key, 'status', status, status .. '_at', now)
end

-- Give back what is reserved for the results of up to `lines` lines.
local function unreserve(batch, lines)
  lines = math.min(lines, tonumber(call('HGET', batch.key, 'reserved')) or 0)
  if lines == 0 then return end
  call('HINCRBY', batch.key, 'reserved', -lines)
  charge_storage(batch.owner, batch.key, -lines * RESERVED_LINE_BYTES)
end

local function close_batch(batch, status)
  unreserve(batch, math.huge)
  local expires = now + batch.retention
  move_batch(batch, status)
  call('HDEL', batch.key, 'lease', 'paused')
  call('DEL', key('flight', batch.id), key('suspects', batch.id), key('unread', batch.id))
  drop_unsettled(batch.output)
  drop_unsettled(batch.error)
  call('ZREM', FEEDING, batch.id)
  call('SREM', key('open_batches', batch.owner), batch.id)
  for _, id in ipairs({batch.input, batch.output, batch.error, batch.table, batch.earlier}) do
    call('SREM', key('users', id), batch.id)
    if call('EXISTS', key('users', id)) == 0
        and call('EXISTS', key('file', id)) == 1 then
      call('HSETNX', key('file', id), 'expires', expires)
      expire('file', id, call('HGET', key('file', id), 'expires'))
    end
  end
  if batch.idempotency then
    call('PEXPIREAT', key('idempotency', batch.idempotency), expires)
  end
  notify(batch.key, batch.id, status, '')
  expire('batch', batch.id, expires)
end

-- A feeder's every call shows its lease, and renews it.
local function held_batch()
  local batch, lease = fetch_batch(take()), take()
  if not batch or batch.lease ~= lease then return nil end
  call('ZADD', FEEDING, now + LEASE_MS, batch.id)
  return batch
end

-- Lines are taken from the input in order, so one number says which of them have been.
local function pass_line(batch, line, offset)
  if tonumber(line) <= tonumber(batch.line) then return false end
  batch.line = line
  call('HSET', batch.key, 'line', line, 'offset', offset)
  return true
end
