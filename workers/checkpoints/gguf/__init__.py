"""What a GGUF file says of its model, short of its weights."""
