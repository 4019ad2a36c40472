"""Letting other machines run jobs: their addresses, their rights, and the gateway between."""
