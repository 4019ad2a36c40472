-- Answers whether a job with this idempotency key may be in the database.
-- flags: no-writes
return archive.may_have_key(take()) and 1 or 0
