"""The client for code that blocks. Threads may share one."""

import tempfile
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import IO, Any, Self, Unpack

import httpx2

from tokenspool.client import admin, batches, calls, pooling
from tokenspool.client.batches import Requests
from tokenspool.client.calls import BaseClient, Call, OnPrompt, OnStatus, job_path
from tokenspool.client.data import (
    ApiKey,
    Batch,
    BatchFields,
    BatchResult,
    DailyUsage,
    EmbeddingFields,
    Event,
    Job,
    JobFields,
    Model,
    RerankFields,
)
from tokenspool.client.images import ImageSource
from tokenspool.client.pooling import Documents, Inputs, Ranking, Vectors
from tokenspool.client.retries import Failure, Retries


class Client(BaseClient[httpx2.Client]):
    _connect = httpx2.Client

    def submit(
        self,
        prompt: str | Sequence[int] | None = None,
        *,
        images: Sequence[ImageSource] = (),
        idempotency_key: str | None = None,
        **fields: Unpack[JobFields],
    ) -> Job:
        """Start a job. Give your own key to get the same job after your own process restarts."""
        return Job.load(self.send(calls.submit_call(prompt, fields, idempotency_key, images)))

    def get(self, job_id: str) -> Job:
        """Return the job as it is now, with its text so far. A failed job does not raise."""
        return Job.load(self.send(Call("GET", job_path(job_id))))

    def wait(self, job_id: str, timeout: float | None = None) -> Job:
        """Return the job once it is completed or cancelled. A failed one raises JobFailedError."""
        polls = self._long_polls(job_id, timeout)
        while not (job := Job.load(self.send(next(polls)))).has_ended:
            pass
        return calls.raise_if_failed(job)

    def cancel(self, job_id: str) -> Job:
        return Job.load(self.send(Call("POST", job_path(job_id, "/cancel"))))

    def delete(self, job_id: str) -> None:
        """Cancel a job and erase its prompt and output. One that is gone already is no error."""
        with calls.unless_gone():
            self.send(Call("DELETE", job_path(job_id)))

    def list(
        self,
        status: str | Sequence[str] = (),
        *,
        metadata: Mapping[str, Any] | None = None,
        search: str = "",
        limit: int | None = None,
    ) -> Iterator[Job]:
        """Yield jobs, newest first, fetching pages as they are needed."""
        pages = calls.PageCursor(status, metadata, search, limit)
        for call in pages.calls():
            yield from pages.advance(self.send(call))

    def stream(
        self,
        job_id: str,
        after: int = 0,
        *,
        on_status: OnStatus | None = None,
        on_prompt: OnPrompt | None = None,
        deltas: bool = False,
    ) -> Generator[Event, None, None]:
        """Yield each token after event `after`, once, then the end. A failed job then raises."""
        cursor = calls.StreamCursor(job_id, after, self._policy, on_status, deltas, on_prompt)
        while True:
            failure: Failure = calls.early_end_error()
            try:
                with self._http.stream(**cursor.reconnect()) as response:
                    if cursor.is_stream(response):
                        for data in response.iter_bytes():
                            yield from cursor.advance(data)
                    else:
                        response.read()
                        failure = response
            except httpx2.TransportError as error:
                failure = error
            if cursor.has_ended:
                return
            if isinstance(failure, httpx2.Response) and failure.status_code == 204:
                calls.raise_if_failed(self.get(job_id))
                return
            time.sleep(cursor.retries.delay_after(failure))

    def embed(
        self,
        inputs: Inputs,
        *,
        idempotency_key: str | None = None,
        **fields: Unpack[EmbeddingFields],
    ) -> Vectors:
        """Return each input's vector. The job is then erased, unless it has a key or retention."""
        request = pooling.embedding(inputs, fields, idempotency_key)
        return pooling.read_vectors(self._pool(request))

    def rerank(
        self,
        query: str,
        documents: Documents,
        *,
        idempotency_key: str | None = None,
        **fields: Unpack[RerankFields],
    ) -> Ranking:
        """Return the documents' places and scores, best first. The job goes as in `embed`."""
        request = pooling.reranking(query, documents, fields, idempotency_key)
        return pooling.read_ranking(self._pool(request))

    def _pool(self, request: pooling.PoolingRequest) -> dict[str, Any]:
        job_id = (self.send(request.submit_call()))["id"]
        self.wait(job_id)
        answer = pooling.completed(self.send(request.get_call(job_id)))
        if not request.is_kept:
            self.delete(job_id)
        return answer

    def submit_batch(self, requests: Requests, **fields: Unpack[BatchFields]) -> Batch:
        """Start a batch of bodies for /v1/jobs, or for `endpoint`. A mapping names each one."""
        with tempfile.TemporaryFile() as file:
            batches.write_requests(requests, file)
            uploaded = self.send(batches.upload_call(file))
        return Batch.load(self.send(batches.submit_call(uploaded["id"], fields)))

    def get_batch(self, batch_id: str) -> Batch:
        return Batch.load(self.send(batches.get_call(batch_id)))

    def wait_batch(self, batch_id: str, timeout: float | None = None) -> Batch:
        """Return the batch once it has ended. A refused input raises BatchFailedError."""
        for pause, call in batches.polls(batch_id, timeout):
            time.sleep(pause)
            if (batch := Batch.load(self.send(call))).has_ended:
                break
        return batches.raise_if_failed(batch)

    def pause_batch(self, batch_id: str) -> Batch:
        return Batch.load(self.send(batches.steer_call(batch_id, "pause")))

    def resume_batch(self, batch_id: str) -> Batch:
        return Batch.load(self.send(batches.steer_call(batch_id, "resume")))

    def cancel_batch(self, batch_id: str) -> Batch:
        return Batch.load(self.send(batches.steer_call(batch_id, "cancel")))

    def batch_results(self, batch_id: str) -> Iterator[BatchResult]:
        """Yield the results so far: the answers as they were completed, then the errors."""
        for call in batches.result_calls(self.get_batch(batch_id)):
            with tempfile.TemporaryFile() as file:
                self.fetch(call, file)
                yield from batches.read_results(file)

    def usage(self, **wanted: Unpack[admin.UsageFilter]) -> admin.UsageRows:
        """Return the tokens used, by day, key and model. Only an admin sees other keys'."""
        return list(map(DailyUsage.load, (self.send(admin.usage_call(wanted)))["data"]))

    def current_key(self) -> ApiKey:
        """Return this client's own key, with its limits and what is left of today's budget."""
        return ApiKey.load(self.send(admin.key_call("GET", "current")))

    def list_keys(self) -> admin.Keys:
        return list(map(ApiKey.load, (self.send(admin.key_call("GET")))["data"]))

    def create_key(self, name: str, **limits: Unpack[admin.KeyFields]) -> ApiKey:
        """Make a key. Its secret is in `key`, this once."""
        return ApiKey.load(self.send(admin.key_call("POST", None, {"name": name, **limits})))

    def get_key(self, id_or_name: str) -> ApiKey:
        return ApiKey.load(self.send(admin.key_call("GET", id_or_name)))

    def update_key(self, id_or_name: str, **changes: Unpack[admin.KeyChanges]) -> ApiKey:
        """Change what is given, and leave the rest. None lifts a limit."""
        return ApiKey.load(self.send(admin.key_call("PATCH", id_or_name, changes)))

    def revoke_key(self, id_or_name: str) -> ApiKey:
        return ApiKey.load(self.send(admin.key_call("DELETE", id_or_name)))

    def list_models(self) -> admin.Models:
        """Return the models that this key may use, also those that have yet to be loaded."""
        return list(map(Model.load, (self.send(admin.list_models_call()))["data"]))

    def add_model(self, model: str, **options: Any) -> Model:
        """Add a model, with a worker's options. It is downloaded and loaded after this returns."""
        return Model.load(self.send(admin.add_model_call({"model": model, **options})))

    def load_model(self, name: str) -> Model:
        """Have a model loaded, without waiting for it."""
        return Model.load(self.send(admin.steer_model_call(name, "load")))

    def unload_model(self, name: str) -> Model:
        return Model.load(self.send(admin.steer_model_call(name, "unload")))

    def send(self, call: Call) -> Any:
        """Send a request that is safe to repeat, with retries, and return its JSON response."""
        return calls.body_of(self.fetch(call))

    def fetch(self, call: Call, file: IO[bytes] | None = None) -> httpx2.Response:
        """Return the response. With a `file`, its body goes there, and may have any size."""
        retries = Retries(self._policy, call.deadline)
        while True:
            try:
                with self._http.stream(call.method, call.path, **call.options) as response:
                    if file and response.is_success:
                        file.seek(0)
                        file.truncate()
                        file.writelines(response.iter_bytes())
                        file.seek(0)
                    else:
                        response.read()
            except httpx2.TransportError as error:
                time.sleep(retries.delay_after(error))
                continue
            if response.is_success:
                retries.succeeded()
                return response
            time.sleep(retries.delay_after(response))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
