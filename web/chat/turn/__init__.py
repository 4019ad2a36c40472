"""An assistant's turn, for every dialect: its prompt and grammar, and parsing its text."""
