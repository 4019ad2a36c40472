-- The time, and the oldest tombstones, each followed by its number.
-- flags: no-writes
return {now, call('ZRANGE', key('tombstones'), 0, take() - 1, 'WITHSCORES')}
