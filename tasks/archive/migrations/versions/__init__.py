"""One file for each change of the schema, named vREVISION_WHAT.py."""
