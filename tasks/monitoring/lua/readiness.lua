-- Answers why new work would be refused, if it would, and the workers' troubles.
-- It counts as a write, so it fails wherever a submit would.
return {lacks_room(0), call('ZRANGEBYSCORE', key('troubles'), now, '+inf')}
