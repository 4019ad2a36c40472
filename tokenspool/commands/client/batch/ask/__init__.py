"""What is asked of the model: the input with its options, and the rows to do again."""
