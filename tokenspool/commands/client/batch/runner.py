"""Getting a result for every request that lacks one, whatever earlier runs left behind."""

import argparse
import io
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tokenspool.client.blocking import Client
from tokenspool.commands.client.batch.command import Selection
from tokenspool.commands.client.batch.journal import Journal
from tokenspool.commands.client.batch.ledger import Ledger
from tokenspool.commands.client.batch.remote import (
    POLL_INTERVAL,
    Part,
    RemoteBatch,
    split_batches,
    try_options,
)
from tokenspool.commands.client.console import tell
from tokenspool.errors import StartError
from tokenspool.tables.batch.images import ImageFiles
from tokenspool.tables.batch.outcomes import outcome
from tokenspool.units import show_count

# The server allows a key 100 unfinished batches, and this leaves some for other runs.
MAX_OPEN_BATCHES = 80
# The server keeps a batch's input in memory, so images go to it a few at a time.
MAX_OPEN_IMAGE_BATCHES, BYTES_PER_IMAGE_BATCH = 8, 64 * 2**20
SECONDS_PER_LOG_LINE = 10


class Runner:
    def __init__(
        self,
        client: Client,
        journal: Journal,
        plan: Ledger,
        arguments: argparse.Namespace,
        images: ImageFiles | None = None,
    ):
        self._images = images
        self._client = client
        self._journal = journal
        self._plan = plan
        self._arguments = arguments
        self.batches: list[RemoteBatch] = []

    def run(self, trial: dict[str, Any] | None) -> None:
        """Do what the options say, and save the results so far. `trial` tries the options."""
        self.batches = RemoteBatch.earlier(self._client, self._journal)
        if self._arguments.cancel or self._arguments.pause:
            for batch in self.batches:
                if self._arguments.cancel:
                    batch.cancel()
                else:
                    batch.post_action("pause")
                batch.collect()
            return
        self._take_over(trial)
        unsent, requests = self._plan.unsent()
        if unsent and trial:
            try_options(self._client, trial)
        done = self._plan.size - unsent - sum(batch.record.size for batch in self.batches)
        for batch in self.batches:
            _announce(batch)
        parts = split_batches(requests)
        if images := self._images:
            inlined = (each._replace(body=images.inline(each.body)) for each in requests)
            parts = split_batches(inlined, BYTES_PER_IMAGE_BATCH)
        self._send(parts)
        if self._arguments.detach:
            for batch in self.batches:
                batch.collect()
        elif self.batches:
            self._watch(parts, done)

    @property
    def _open(self) -> list[RemoteBatch]:
        return [batch for batch in self.batches if batch.is_open]

    def _take_over(self, trial: dict[str, Any] | None) -> None:
        """Resume the earlier runs' batches that still fit the input, and end the others."""
        unfitting = self._plan.unfitting() if self._open else set()
        stale = [batch for batch in self._open if batch.record.token in unfitting]
        if self._arguments.sample and self._open:
            beyond = self._plan.unfitting(in_scope=True) - unfitting
            if any(batch.record.token in beyond for batch in self._open):
                raise StartError("a larger run is under way; leave out --sample, or --cancel it")
        if stale:
            # A mistyped option must not end a run that is under way.
            if trial:
                try_options(self._client, trial)
            tell("The input or the options changed, so the last run's batch is cancelled.")
        for batch in self.batches:
            if batch in stale or batch.state.status == "cancelling":
                batch.cancel()
            if not batch.is_open:
                batch.collect()
        self.batches = self._open
        ranges, statuses = self._arguments.redo or Selection()
        if self._arguments.retry_failed:
            statuses += ("failed",)
        if ranges or statuses:
            self._forget(Selection(ranges, statuses))
        for batch in self.batches:
            if batch.state.paused_at:
                batch.post_action("resume")

    def _forget(self, rows: Selection) -> None:
        """Forget the results of these rows, so that they are run again."""
        for batch in self.batches:
            batch.collect()
        count = self._plan.choose(
            entry.n
            for entry in self._plan.entries(in_scope=True)
            if entry.answer and rows.has(entry.number, outcome(entry).kind)
        )
        tell(f"Rows to run again: {count:,}.")
        for batch in self.batches:
            # A batch that has one of these rows would bring its old result back.
            if self._plan.has_chosen(batch.record):
                batch.cancel()
                batch.collect()
        self.batches = self._open
        self._plan.forget_chosen()

    def _send(self, parts: Iterator[Part]) -> None:
        fields = {
            "completion_window": self._arguments.window,
            "metadata": dict(self._arguments.metadata or ()),
            "webhook_url": self._arguments.webhook_url,
        }
        # A file's name on Linux need not be UTF-8.
        name = Path(self._arguments.file).absolute().name.encode(errors="replace").decode()
        most = MAX_OPEN_IMAGE_BATCHES if self._images else MAX_OPEN_BATCHES
        for part in islice(parts, max(0, most - len(self._open))):
            self.batches.append(RemoteBatch.start(self._client, self._journal, part, name, fields))
            _announce(self.batches[-1])

    def _watch(self, parts: Iterator[Part], done: int) -> None:
        """Show the progress, save each batch as it ends, and send the parts that had to wait."""
        told = None
        with _progress_bar(self._plan.size, done + self._count("completed", "failed")) as bar:
            while watched := [batch for batch in self.batches if not batch.is_collected]:
                time.sleep(POLL_INTERVAL)
                for batch in watched:
                    batch.refresh()
                    if not batch.is_open:
                        batch.collect()
                failed = self._count("failed")
                notes = [f"{failed} failed"] if failed else []
                notes += ["paused"] if any(batch.state.paused_at for batch in watched) else []
                reasons = (batch.state.waiting_reason for batch in watched)
                if (reason := next(filter(None, reasons), None)) and reason != told:
                    bar.clear()
                    tell((told := reason)["message"])
                notes += ["waits for the budget"] if reason else []
                bar.set_postfix_str(", ".join(notes), refresh=False)
                bar.update(done + self._count("completed", "failed") - bar.n)
                self._send(parts)

    def _count(self, *names: str) -> int:
        return sum(batch.state.request_counts[name] for batch in self.batches for name in names)


class LogLines(io.TextIOBase):
    """Takes a progress bar where stderr is a log, and writes each drawing of it as a line."""

    def write(self, text: str) -> int:
        if text.strip():
            tell(text.strip())
        return len(text)


def _progress_bar(total: int, done: int) -> "tqdm[Any]":
    in_log = {"file": LogLines(), "mininterval": SECONDS_PER_LOG_LINE, "ascii": True}
    how: dict[str, Any] = {"dynamic_ncols": True} if sys.stderr.isatty() else in_log
    # Rows end in bursts, so the rate is the whole run's.
    return tqdm(total=total, initial=done, unit="row", smoothing=0, miniters=0, **how)


def _announce(batch: RemoteBatch) -> None:
    tell(f"{batch.state.id} has {show_count(batch.record.size, 'row')}.")
