"""What the deployment is doing: /metrics and /v1/status."""
