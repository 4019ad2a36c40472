"""One HTTP exchange: reading the request, refusing a bad one, and noticing a client that left."""
