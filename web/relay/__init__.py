"""Bringing a job's events to its readers. The log is the truth, and pub/sub the fast path."""
