"""Token ids in, tokens out: continuous batching over a paged KV pool."""
