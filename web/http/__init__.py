"""What every route stands on: requests, access, shared services and the OpenAPI document."""
