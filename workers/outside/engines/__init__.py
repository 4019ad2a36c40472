"""One module for each outside engine, which both starts it and speaks to it."""
