"""The race on a GPU: `tokenspool up` over HTTP, with random weights in real models' shapes."""
