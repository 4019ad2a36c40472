"""The client for code that blocks. Threads may share one."""

import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, Self, Unpack

import httpx2

from tokenspool.client import calls
from tokenspool.client.calls import BaseClient, Call, OnStatus, job_path
from tokenspool.client.data import Event, Job, JobFields
from tokenspool.client.retries import Retries, Trouble


class Client(BaseClient[httpx2.Client]):
    def submit(
        self,
        prompt: str | Sequence[int] | None = None,
        *,
        idempotency_key: str | None = None,
        **fields: Unpack[JobFields],
    ) -> Job:
        """Start a job. Give your own key to get the same job after your own process restarts."""
        return Job.load(self.send(calls.submitting(prompt, fields, idempotency_key)))

    def get(self, job_id: str) -> Job:
        """The job as it is now, with its text so far. It does not raise for a failed one."""
        return Job.load(self.send(Call("GET", job_path(job_id))))

    def wait(self, job_id: str, timeout: float | None = None) -> Job:
        """The job, once it is completed or cancelled. A failed one raises JobFailedError."""
        waits = self._waits(job_id, timeout)
        while not (job := Job.load(self.send(next(waits)))).has_ended:
            pass
        return calls.unless_failed(job)

    def cancel(self, job_id: str) -> Job:
        return Job.load(self.send(Call("POST", job_path(job_id, "/cancel"))))

    def list(
        self,
        status: str | Sequence[str] = (),
        *,
        metadata: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> Iterator[Job]:
        """Newest first. It fetches pages as they are needed."""
        pages = calls.Pages(status, metadata, limit)
        for call in pages.calls():
            yield from pages.take(self.send(call))

    def stream(
        self, job_id: str, after: int = 0, *, on_status: OnStatus | None = None
    ) -> Generator[Event, None, None]:
        """Each token after the event `after`, once, then the end. A failed job then raises."""
        reading = calls.Reading(job_id, after, self._contact, on_status)
        while True:
            trouble: Trouble = calls.broken_off()
            try:
                with self._http.stream(**reading.reconnect()) as response:
                    if reading.is_stream(response):
                        for data in response.iter_bytes():
                            yield from reading.take(data)
                    else:
                        response.read()
                        trouble = response
            except httpx2.TransportError as error:
                trouble = error
            if reading.has_ended:
                return
            if isinstance(trouble, httpx2.Response) and trouble.status_code == 204:
                calls.unless_failed(self.get(job_id))
                return
            time.sleep(reading.retries.pause_after(trouble))

    def send(self, call: Call) -> Any:
        """The JSON answer to a request that is safe to repeat."""
        return calls.body_of(self.fetch(call))

    def fetch(self, call: Call) -> httpx2.Response:
        retries = Retries(self._contact, call.deadline)
        while True:
            try:
                response = self._http.request(call.method, call.path, **call.options)
            except httpx2.TransportError as error:
                time.sleep(retries.pause_after(error))
                continue
            if response.is_success:
                retries.succeeded()
                return response
            time.sleep(retries.pause_after(response))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def _connect(self, options: dict[str, Any]) -> httpx2.Client:
        return httpx2.Client(**options)
