"""Ollama's API, checked against Ollama itself and with its clients."""
