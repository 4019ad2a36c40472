"""The Triton dialect: its generate extension, with health and metadata."""
