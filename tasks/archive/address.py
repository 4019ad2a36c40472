"""The forms of --database-url."""

import argparse
from pathlib import Path

SQLITE = "sqlite:///"
POSTGRESQL = ("postgresql://", "postgres://")
NO_DATABASE = "none"


def sqlite_url(file: Path) -> str:
    return f"{SQLITE}{file.expanduser().absolute()}"


def parse_database_url(text: str) -> str:
    if text.startswith(SQLITE) and text.removeprefix(SQLITE) not in ("", ":memory:"):
        return sqlite_url(Path(text.removeprefix(SQLITE)))
    if text in ("", NO_DATABASE) or text.startswith(POSTGRESQL):
        return text
    # The text may hold a password, so it is not repeated.
    raise argparse.ArgumentTypeError(
        "give sqlite:////PATH/FILE, postgresql://USER:PASSWORD@HOST/DATABASE or none"
    )
