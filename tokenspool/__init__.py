"""The tokenspool command."""
