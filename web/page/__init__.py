"""The page at /, and the browser client that it is made with."""
