"""`tokenspool batch`: its options."""

import argparse
import re
from typing import NamedTuple

from tokenspool.commands.client import request
from tokenspool.commands.client.connection import add_connection
from tokenspool.options import whole
from tokenspool.tables.shape import MAX_HEADER_ROW, NO_HEADER

MAX_ROWS_PER_SAMPLE = 10_000
EXIT_CODES_HELP = """\
It can be stopped at any time. The same command goes on from there, and redoes nothing.

exit codes: 0 every row completed, 1 some failed or their JSON was cut short, 2 refused,
3 cancelled, 4 server unavailable, 130 detached by Ctrl-C (the batch goes on)"""
STATUSES = {
    "failed": ["failed"],
    "cut_short": ["cut_short"],
    "all": ["completed", "cut_short", "failed"],
}
RANGE = re.compile(r"(\d{1,10})(?:\s*[-\u2013]\s*(\d{1,10}))?")


class Selection(NamedTuple):
    ranges: tuple[range, ...] = ()
    statuses: tuple[str, ...] = ()

    def has(self, number: int, status: str) -> bool:
        return status in self.statuses or any(number in each for each in self.ranges)


def selection(text: str) -> Selection:
    ranges, statuses = list[range](), list[str]()
    for item in (each.strip().lower() for each in text.split(",")):
        found = RANGE.fullmatch(item)
        if found and (numbers := range(int(found[1]), int(found[2] or found[1]) + 1)):
            ranges.append(numbers)
        elif (word := re.sub("[- ]", "_", item)) in STATUSES:
            statuses += STATUSES[word]
        else:
            raise argparse.ArgumentTypeError(
                f"{item!r} is not a row's number, a range such as 5-9, or one of"
                f" {', '.join(STATUSES)}"
            )
    return Selection(tuple(ranges), tuple(statuses))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        metavar="FILE",
        help="JSON Lines, CSV, xlsx, one prompt a line, or a folder of images; - is stdin",
    )
    parser.add_argument("--out", metavar="RESULTS", help="a .jsonl, .csv, .tsv or .xlsx file")
    add_connection(
        parser,
        "print the summary as JSON; with --dry-run, each request",
        "tokenspool batch prompts.txt --out answers.csv --max-tokens 200",
        'tokenspool batch tickets.xlsx --template "Summarise: {body}" --dry-run',
        "tokenspool batch mail.xlsx --schema order.json --out orders.xlsx --sample 20",
        "tokenspool batch receipts/ --schema receipt.json --out receipts.xlsx",
        "tokenspool batch requests.jsonl --out results.jsonl --retry-failed",
    )
    parser.epilog = f"{parser.epilog}\n\n{EXIT_CODES_HELP}"

    reading = parser.add_argument_group("the input")
    prompt = reading.add_mutually_exclusive_group()
    prompt.add_argument("--column", metavar="NAME", help="the prompt's column (default: prompt)")
    prompt.add_argument(
        "--template", metavar="TEXT", help="the prompt, with columns in {braces}; or @FILE"
    )
    reading.add_argument(
        "--image-column",
        action="append",
        metavar="NAME",
        help="a column of image files; may be repeated",
    )
    reading.add_argument("--sheet", metavar="NAME", help="default: the one that has the columns")
    reading.add_argument(
        "--separator", metavar="SIGN", help="such as ';', tab or none (default: detected)"
    )
    reading.add_argument(
        "--header-row",
        type=whole(NO_HEADER, MAX_HEADER_ROW),
        metavar="N",
        help="the row that names the columns; 0 is none (default: detected)",
    )
    reading.add_argument(
        "--format", choices=("jsonl", "csv", "xlsx", "lines"), help="default: detected"
    )
    reading.add_argument("--encoding", metavar="NAME", help="such as cp1251 (default: detected)")

    running = parser.add_argument_group("the run")
    running.add_argument(
        "--schema",
        type=request.schema,
        metavar="FILE",
        help="a JSON Schema for the answers; each of its fields gets a column",
    )
    running.add_argument(
        "--sample",
        type=whole(1, MAX_ROWS_PER_SAMPLE),
        metavar="N",
        help="run only N rows, and estimate the time for the rest",
    )
    running.add_argument(
        "--redo",
        type=selection,
        metavar="ROWS",
        help="run these again: numbers and ranges as in 2,5-9, or failed, cut_short or all",
    )
    running.add_argument("--retry-failed", action="store_true", help="redo the rows that failed")
    running.add_argument(
        "--window", default="30d", metavar="TIME", help="how long it may take (default: 30d)"
    )
    instead = running.add_mutually_exclusive_group()
    instead.add_argument("--dry-run", action="store_true", help="print the prompts; send nothing")
    instead.add_argument("--detach", action="store_true", help="write the results so far; return")
    instead.add_argument("--pause", action="store_true", help="pause it until it is run again")
    instead.add_argument("--cancel", action="store_true", help="end it; keep the results so far")
    request.add_fields(parser)


def run(arguments: argparse.Namespace) -> int:
    # Imported here, so that --help does not wait for it.
    from tokenspool.commands.client.batch.steps import run_batch

    return run_batch(arguments)
