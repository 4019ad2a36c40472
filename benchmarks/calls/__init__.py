"""The time of everything that users call, beside its floor or its peer."""
