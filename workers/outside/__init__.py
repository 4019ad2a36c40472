"""A token source that is a running vLLM or llama-server, spoken to in token ids over HTTP."""
