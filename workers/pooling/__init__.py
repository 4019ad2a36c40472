"""The built-in engine for embedding models: token ids in, vectors out."""
