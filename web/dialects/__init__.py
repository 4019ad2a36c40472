"""Each family of routes, as a view of the same job and log."""
