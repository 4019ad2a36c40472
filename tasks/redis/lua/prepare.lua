-- Give an empty store its format, and the secret that signs job tokens.
call('HSETNX', key('store'), 'format', FORMAT)
call('HSETNX', key('store'), 'secret', take())
call('HSETNX', COUNTERS, 'since', now)
