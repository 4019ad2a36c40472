"""Runs `tokenspool`, and kills it just before the first SQL statement that starts with argv[1]."""

import os
import runpy
import signal
import sqlite3
import sys

from tokenspool.commands.client.batch import journal

FATAL, connect = sys.argv.pop(1), sqlite3.connect


def watch(statement):
    if statement.startswith(FATAL):
        os.kill(os.getpid(), signal.SIGKILL)


def watched(*arguments, **options):
    (db := connect(*arguments, **options)).set_trace_callback(watch)
    return db


sqlite3.connect = watched
journal.CACHE_KIB = 1  # An open transaction then writes into the file, as a large one does.
runpy.run_module("tokenspool", run_name="__main__")
