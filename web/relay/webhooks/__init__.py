"""Webhooks: one signed event at the end of a job or batch."""
