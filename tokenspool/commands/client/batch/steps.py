"""`tokenspool batch` from start to end: read, run, write, sum up."""

import argparse
import errno
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import Any

from tokenspool.client.errors import TokenspoolError, UnreachableError
from tokenspool.commands.client.batch import older_formats, sample
from tokenspool.commands.client.batch.input import Input, print_prompts
from tokenspool.commands.client.batch.journal import Journal
from tokenspool.commands.client.batch.ledger import Ledger
from tokenspool.commands.client.batch.remote import RemoteBatch
from tokenspool.commands.client.batch.results import STATUSES, Summary, replacing
from tokenspool.commands.client.batch.runner import Runner
from tokenspool.commands.client.connection import connect
from tokenspool.commands.client.console import tell, write_json
from tokenspool.commands.client.decoding import snapshot
from tokenspool.commands.client.exits import EXIT_CODES
from tokenspool.errors import INTERRUPTED, StartError
from tokenspool.tables.batch.outcomes import Columns, outcome
from tokenspool.tables.writer import SUFFIXES, write_table

# After a Ctrl-C, the results so far are not worth a long wait for the server.
PATIENCE_AFTER_INTERRUPT = 2
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def run_batch(arguments: argparse.Namespace) -> int:
    _check_options(arguments)
    out = _results_path(arguments) if arguments.out or not arguments.dry_run else None
    is_folder = arguments.file != "-" and os.path.isdir(os.path.expanduser(arguments.file))
    with nullcontext() if is_folder else snapshot(arguments.file) as file:
        given = Input(file, arguments)
        if not out or arguments.dry_run:
            print_prompts(given, out, arguments.json)
            return 0
        with closing(Journal(out)) as journal:
            try:
                return Run(given, out, journal, arguments).run()
            except (sqlite3.OperationalError, OSError) as error:
                if isinstance(error, OSError) and error.errno not in NO_ROOM:
                    raise
                raise StartError(
                    f"cannot keep the progress in {journal.path} and the temporary folder: {error}"
                ) from error


class Run:
    def __init__(self, given: Input, out: Path, journal: Journal, arguments: argparse.Namespace):
        self._input, self._out, self._journal, self._arguments = given, out, journal, arguments
        self._plan = Ledger(journal, given.pairs())
        older_formats.convert(journal, given)
        self._batches: list[RemoteBatch] = []
        self._slots = 0
        self._clocked: float | None = None  # seconds a row
        given.check_output(out)
        for numbers in arguments.redo.ranges if arguments.redo else ():
            if not self._plan.has_rows(numbers):
                span = f"{numbers[0]}" + (f" to {numbers[-1]}" if numbers[1:] else "")
                raise StartError(f"--redo: {arguments.file} has no prompt in row {span}")
        if arguments.sample:
            self._plan.limit_to_sample(arguments.sample)

    def run(self) -> int:
        is_interrupted = False
        try:
            self._get_results()
        except KeyboardInterrupt:
            self._get_results_so_far()
            is_interrupted = True
        except UnreachableError:
            tell("Nothing is lost. Run the command again when the server is back.")
            raise
        summary = self._write()
        self._report(summary)
        if is_interrupted:
            return INTERRUPTED
        if any(batch.is_open for batch in self._batches):
            return 0
        if summary.counts["pending"] > self._plan.prompts - self._plan.size:
            return EXIT_CODES["cancelled"]
        has_faults = summary.counts["failed"] or summary.counts["cut_short"]
        return EXIT_CODES["failed" if has_faults else "completed"]

    def _get_results(self) -> None:
        with connect(self._arguments) as client:
            runner = Runner(client, self._journal, self._plan, self._arguments, self._input.images)
            started_at = time.monotonic()
            runner.run(self._input.maker.trial())
            self._batches = runner.batches
            if rows := sum(batch.record.size for batch in runner.batches):
                self._clocked = (time.monotonic() - started_at) / rows
            if self._arguments.sample:
                self._slots = sample.count_slots(client)

    def _get_results_so_far(self) -> None:
        hurried = connect(self._arguments, patience=PATIENCE_AFTER_INTERRUPT)
        with suppress(TokenspoolError, KeyboardInterrupt), hurried as client:
            self._batches = RemoteBatch.earlier(client, self._journal)
            for batch in self._batches:
                batch.collect()

    def _write(self) -> Summary:
        given, suffix, summary = self._input, self._out.suffix.lower(), Summary()
        columns = Columns(given.source.columns, given.fields, self._plan.extras(), suffix)

        def added() -> Iterator[list[Any]]:
            for entry in self._plan.entries():
                summary.add(entry.place, found := outcome(entry))
                yield columns.values(found)

        with replacing(self._out, self._journal) as file:
            write_table(file, suffix, given.source, columns.names, added(), given.note)
        return summary

    def _report(self, summary: Summary) -> None:
        counts, estimate = summary.counts, None
        if self._arguments.sample:
            sample.show_answers(self._plan.entries(in_scope=True))
        tell(f"{self._out}: {summary.totals()}.")
        for reason in summary.reasons():
            tell(str(reason))
        if counts["failed"]:
            tell("Add --retry-failed to redo the rows that failed.")
        if any(batch.state.paused_at for batch in self._batches):
            tell("The batch is paused. Run the command again without --pause to resume it.")
        elif any(batch.is_open for batch in self._batches):
            tell("The batch goes on. Run the command again for its results, or add --cancel.")
        elif counts["pending"] and self._arguments.sample:
            estimate = self._estimate(counts["pending"])
            tell("Run the command again, without --sample, to do the rest.")
        elif counts["pending"]:
            tell("Run the command again, without --cancel, to do the rest.")
        if counts["pending"] and self._arguments.redo:
            tell("Leave out --redo then, or the rows that it has finished are run once more.")
        if self._arguments.json:
            write_json(
                {
                    "out": str(self._out),
                    **{name: counts[name] for name in STATUSES},
                    "completed_at_limit": summary.completed_at_limit,
                    "reasons": [reason._asdict() for reason in summary.reasons()],
                    "estimated_seconds": estimate,
                    "batches": [batch.state.id for batch in self._batches],
                }
            )

    def _estimate(self, rows: int) -> float | None:
        each = sample.seconds_per_row(self._plan.entries(in_scope=True), self._clocked)
        if each is None:
            return None
        sample.tell_estimate(each * rows, rows, self._plan.size, self._slots)
        return round(each * rows, 3)


def _check_options(arguments: argparse.Namespace) -> None:
    if arguments.schema and arguments.response_format:
        raise StartError("--schema is the response format, so leave out --response-format")
    for doing in ("sample", "redo", "retry_failed"):
        for instead in ("dry_run", "pause", "cancel"):
            # To stop a run, a user adds --cancel or --pause to the command that started it.
            if getattr(arguments, doing) and getattr(arguments, instead):
                names = (f"--{name}".replace("_", "-") for name in (doing, instead))
                tell("{} does not apply with {}.".format(*names))
                setattr(arguments, doing, None)


def _results_path(arguments: argparse.Namespace) -> Path:
    if not arguments.out:
        raise StartError("batch needs --out RESULTS, or --dry-run")
    out, source = Path(arguments.out).expanduser(), Path(arguments.file).expanduser()
    if out.suffix.lower() not in SUFFIXES:
        raise StartError(f"--out must end in one of {', '.join(SUFFIXES)}, not {out.name!r}")
    if not out.parent.is_dir():
        raise StartError(f"--out: there is no folder {out.parent}")
    if out.exists() and source.exists() and out.samefile(source):
        raise StartError("--out is the input file; name another, so that the input stays as it is")
    return out
