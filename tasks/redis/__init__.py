"""Reaching Redis: its address, the client that calls the store's functions, and Celery's broker."""
