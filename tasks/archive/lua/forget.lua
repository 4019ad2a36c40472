-- Give the archive up, so that the store may use another, or none.
call('DEL', key('archive'))
