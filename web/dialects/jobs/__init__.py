"""The /v1/jobs dialect."""
