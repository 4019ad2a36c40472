"""The archive: the SQL database to which what has ended moves from Redis."""
