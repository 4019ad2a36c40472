"""The server's side of a run: its batches, kept in step with the journal."""

import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import IO, Any, NamedTuple

from tokenspool.client.batches import steer_call, upload_call
from tokenspool.client.blocking import Client
from tokenspool.client.calls import Call, create_call, job_path
from tokenspool.client.data import Batch
from tokenspool.client.errors import ApiError, WaitTimeoutError
from tokenspool.commands.client.batch.journal import BatchRecord, Journal, Key
from tokenspool.commands.client.batch.ledger import Unsent
from tokenspool.commands.client.console import tell
from tokenspool.errors import StartError, reword_advice
from tokenspool.tables.batch.requests import MAX_BYTES_PER_BATCH, MAX_REQUESTS_PER_BATCH, batch_line

POLL_INTERVAL = 0.25


class Part(NamedTuple):
    """The input of one batch."""

    url: str
    keys: list[Key]
    file: IO[bytes]


def split_batches(requests: Iterator[Unsent], most_bytes: int | None = None) -> Iterator[Part]:
    """Split the requests into parts, each of one route and within the server's limits."""
    request = next(requests, None)
    while request:
        with tempfile.TemporaryFile() as file:
            part, size = Part(request.url, [], file), 0
            while request and request.url == part.url and len(part.keys) < MAX_REQUESTS_PER_BATCH:
                line = batch_line(request.key[0], request.body)
                if (size := size + len(line)) > (most_bytes or MAX_BYTES_PER_BATCH):
                    break
                file.write(line)
                part.keys.append(request.key)
                request = next(requests, None)
            file.flush()
            yield part


def try_options(client: Client, job: dict[str, Any]) -> None:
    """Have the server judge the options, by a job that is deleted at once.

    A server that is busy or loading, or has no budget left for the key, cannot say. A batch waits.
    """
    call = create_call("/v1/jobs", job | {"priority": "low"}, uuid.uuid4().hex)
    try:
        made = client.send(replace(call, deadline=time.monotonic()))
    except WaitTimeoutError:
        return
    except ApiError as error:
        if error.status in (400, 404, 413):
            raise StartError(f"no row was sent: {reword_advice(error.message)}") from error
        if error.status < 429 and error.code != "budget_exceeded":
            raise
        return
    client.send(Call("DELETE", job_path(made["id"])))


class RemoteBatch:
    """One batch on the server."""

    def __init__(self, client: Client, journal: Journal, record: BatchRecord):
        self._client = client
        self._journal = journal
        self.record = record
        self.is_collected = False  # whether it has ended and all its results are saved
        call = create_call("/v1/batches", record.body, record.token)
        try:
            self.state = Batch.load(client.send(call))
        except ApiError as error:
            # The server neither has this batch nor made it now, so its rows are still to do.
            if error.code in ("file_not_found", "invalid_request") or error.param == "webhook_url":
                journal.forget_batch(record)
            raise

    @classmethod
    def start(
        cls, client: Client, journal: Journal, part: Part, name: str, fields: dict[str, Any]
    ) -> "RemoteBatch":
        file = client.send(upload_call(part.file, name))
        body = {"input_file_id": file["id"], "endpoint": part.url, **fields}
        return cls(client, journal, journal.add_batch(uuid.uuid4().hex, body, part.keys))

    @classmethod
    def earlier(cls, client: Client, journal: Journal) -> list["RemoteBatch"]:
        """Find the batches that earlier runs noted in the journal."""
        found = []
        for record in journal.batches():
            try:
                found.append(cls(client, journal, record))
            except ApiError as error:
                if error.code != "file_not_found":
                    raise
                tell("The server does not have an earlier run's batch. Its rows are still to do.")
        return found

    @property
    def is_open(self) -> bool:
        return not self.state.has_ended

    def refresh(self) -> None:
        self.state = self._client.get_batch(self.state.id)

    def post_action(self, verb: str) -> None:
        self.state = Batch.load(self._client.send(steer_call(self.state.id, verb)))

    def cancel(self) -> None:
        self.post_action("cancel")
        while self.is_open:
            time.sleep(POLL_INTERVAL)
            self.refresh()

    def collect(self) -> None:
        """Save the results so far in the journal. Once the batch has ended, delete its files."""
        files = list(filter(None, (self.state.output_file_id, self.state.error_file_id)))
        for file_id in files:
            try:
                with tempfile.TemporaryFile() as content:
                    self._client.fetch(Call("GET", f"/v1/files/{file_id}/content"), content)
                    self._journal.add_results(self.record, content)
            except ApiError as error:
                if error.code != "file_not_found":
                    raise
                tell("Some results were deleted from the server. Their rows are still to do.")
        if self.is_open:
            return
        self._journal.forget_batch(self.record)
        self.is_collected = True
        for file_id in (*files, self.record.body["input_file_id"]):
            with suppress(ApiError):
                self._client.send(Call("DELETE", f"/v1/files/{file_id}"))
        if errors := self.state.errors:
            raise StartError(f"the server refused the batch: {errors['data'][0]['message']}")
