"""The client's batches: their requests and answers, apart from how they are sent."""

import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

from tokenspool.client.calls import Call, create_call, in_path
from tokenspool.client.data import Batch, BatchFields, BatchResult
from tokenspool.client.errors import BatchFailedError, WaitTimeoutError

Body = Mapping[str, Any]
Requests = Mapping[str, Body] | Iterable[Body]

# The server keeps it for as long as its batch needs it. This is for one whose batch never came.
UPLOAD_TTL = 3600
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.1, 2.0


def write_requests(requests: Requests, file: IO[bytes]) -> None:
    """Write a batch's input. A mapping's keys are the custom ids; otherwise they count from 0."""
    for name, body in requests.items() if isinstance(requests, Mapping) else enumerate(requests):
        file.write(f"{json.dumps({'custom_id': str(name), 'body': dict(body)})}\n".encode())
    file.flush()


def upload_call(file: IO[bytes], name: str = "requests.jsonl") -> Call:
    form = {"purpose": "batch", "expires_after[seconds]": str(UPLOAD_TTL)}
    return Call("POST", "/v1/files", {"data": form, "files": {"file": (name, file)}})


def submit_call(file_id: str, fields: BatchFields) -> Call:
    return create_call("/v1/batches", {"endpoint": "/v1/jobs", **fields, "input_file_id": file_id})


def get_call(batch_id: str) -> Call:
    return Call("GET", f"/v1/batches/{in_path(batch_id)}")


def steer_call(batch_id: str, verb: str) -> Call:
    return Call("POST", f"/v1/batches/{in_path(batch_id)}/{verb}")


def result_calls(batch: Batch) -> list[Call]:
    files = filter(None, (batch.output_file_id, batch.error_file_id))
    return [Call("GET", f"/v1/files/{file_id}/content") for file_id in files]


def read_results(file: IO[bytes]) -> Iterator[BatchResult]:
    return (BatchResult.load(json.loads(line)) for line in file)


def polls(batch_id: str, timeout: float | None) -> Iterator[tuple[float, Call]]:
    """Yield one poll after another, with the pause before it. Raise when `timeout` has passed."""
    deadline, pause = time.monotonic() + (math.inf if timeout is None else timeout), 0.0
    while True:
        yield pause, Call("GET", get_call(batch_id).path, deadline=deadline)
        if (left := deadline - time.monotonic()) <= 0:
            raise WaitTimeoutError(f"{batch_id} did not end within {timeout} s. It goes on.")
        pause = min(max(MIN_POLL_SECONDS, 1.5 * pause), MAX_POLL_SECONDS, left)


def raise_if_failed(batch: Batch) -> Batch:
    if batch.errors:
        raise BatchFailedError(batch.id, batch.errors["data"])
    return batch
