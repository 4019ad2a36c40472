"""What the user gets: the file and the summary."""
