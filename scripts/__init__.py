"""What `make` and the Dockerfile run."""
