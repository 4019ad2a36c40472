"""Images in prompts: from a file to the rows that take the place of embeddings."""
