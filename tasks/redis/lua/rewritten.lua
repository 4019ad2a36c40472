-- The append-only file has been rewritten without the text of so many erasures.
call('HINCRBY', key('store'), 'erasures', 0 - take())
