-- Give the archive up, so that the store may use another, or none.
call('UNLINK', key('archive'), key('unarchived', 'job'), key('unarchived', 'file'),
  key('tombstones'), key('archived_bytes'), unpack(archive.FILTERS))
