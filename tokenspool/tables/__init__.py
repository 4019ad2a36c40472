"""Reading rows from a user's file, making requests of them, and writing it back with answers.

Nothing here knows of the command line or the network: it takes open files, and gives its notes
to a callback.
"""
