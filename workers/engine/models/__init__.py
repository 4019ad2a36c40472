"""Forward passes over a packed batch."""
