"""/v1/files and /v1/batches, and the feeder that turns a batch into jobs."""
