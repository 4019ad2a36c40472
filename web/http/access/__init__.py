"""Who may use the API: keys, job tokens, origins and host names."""
