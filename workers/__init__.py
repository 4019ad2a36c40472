"""The worker process: one copy of a model, and the Celery slots that feed it."""
