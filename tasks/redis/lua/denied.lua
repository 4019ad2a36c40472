-- Answers the commands that our user's ACL denies, out of a sample of each kind that is needed.
-- flags: no-writes
if not redis.acl_check_cmd then return {} end -- fakeredis
local name, channel, denied = key('job', 'any'), key('events', 'any'), {}
for _, command in ipairs({
  {'PING'}, {'INFO'}, {'FCALL', '', 0}, {'FUNCTION', 'LOAD', ''}, {'DEL', name}, {'PEXPIRE', name, 1},
  {'GET', name}, {'APPEND', name, ''}, {'HGET', name, ''}, {'HSET', name, '', ''},
  {'SCARD', name}, {'SADD', name, ''}, {'ZCARD', name}, {'ZADD', name, 1, ''},
  {'XRANGE', name, '-', '+'}, {'XADD', name, '*', '', ''}, {'LPUSH', name, ''}, {'BRPOP', name, 1},
  {'PUBLISH', channel, ''}, {'SUBSCRIBE', channel}, {'UNSUBSCRIBE', channel},
  {'CONFIG', 'GET', ''},
}) do
  -- A managed service may have removed a command, or this check.
  local is_known, is_allowed = pcall(redis.acl_check_cmd, unpack(command))
  if is_known and not is_allowed then denied[#denied + 1] = command[1] end
end
return denied
