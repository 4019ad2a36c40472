"""A model's files, its tokenizer and its identity, whichever engine runs it."""
