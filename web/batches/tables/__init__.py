"""Batches from a user's table, and the table back with the answers: what the page offers."""
