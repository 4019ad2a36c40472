"""`tokenspool usage`."""

import argparse

from tokenspool.commands.client.connection import add_connection, connect
from tokenspool.commands.client.console import tell, write, write_json, write_table
from tokenspool.errors import StartError

FILTERS = ("start", "end", "key", "model")
COUNTS = ("jobs", "prompt_tokens", "cached_tokens", "completion_tokens")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--start", metavar="DAY", help="the first day (default: 30 days in all)")
    parser.add_argument("--end", metavar="DAY", help="the last day, by UTC (default: today)")
    parser.add_argument("--key", metavar="NAME", help="only this key, by its name or id")
    parser.add_argument("--model", metavar="NAME", help="only this model")
    parser.add_argument("--csv", action="store_true", help="print CSV, for a spreadsheet")
    add_connection(
        parser,
        "print JSON",
        "tokenspool usage --key alice",
        "tokenspool usage --start 2027-01-01 --end 2027-01-31 --csv > january.csv",
    )


def run(arguments: argparse.Namespace) -> int:
    # Imported here, so that --help does not wait for it.
    from tokenspool.client.admin import usage_call

    if arguments.csv and arguments.json:
        raise StartError("give one of --csv and --json")
    wanted = {name: getattr(arguments, name) for name in FILTERS}
    with connect(arguments) as client:
        if arguments.csv:
            write(client.fetch(usage_call(wanted | {"format": "csv"})).text.replace("\r\n", "\n"))
            return 0
        report, own = client.send(usage_call(wanted)), client.current_key()
    if arguments.json:
        write_json(report)
        return 0
    if rows := report["data"]:
        total = {name: sum(row[name] for row in rows) for name in COUNTS}
        cells = (
            [row["day"], row["key_name"] or row["key"] or "-", row["model"], *_counts(row)]
            for row in rows
        )
        write_table(["day", "key", "model", *COUNTS], [*cells, ["total", "", "", *_counts(total)]])
    else:
        tell(f"Nothing was used from {report['start']} through {report['end']}.")
    if own.tokens_per_day is not None:
        tell(f"Left today: {own.today['left_tokens']:,} of {own.tokens_per_day:,} tokens.")
    return 0


def _counts(row: dict[str, int]) -> list[str]:
    return [f"{row[name]:,}" for name in COUNTS]
