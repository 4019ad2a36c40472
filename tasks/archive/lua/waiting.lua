-- Answers how many jobs are due to move.
-- flags: no-writes
return call('ZCOUNT', key('unarchived', 'job'), '-inf', string.format('%d', now - take()))
