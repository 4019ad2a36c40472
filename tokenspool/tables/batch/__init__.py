"""Rows to requests, and answers to columns: what `tokenspool batch` and the page both do."""
