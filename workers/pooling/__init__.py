"""The built-in engine for embedding models and rerankers: token ids in, vectors or scores out."""
