"""Measurements that the docs quote, each run as `python -m benchmarks.NAME`."""
