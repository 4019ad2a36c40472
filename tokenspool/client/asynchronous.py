"""The client for asyncio. Its methods mean what those of `Client` mean."""

import asyncio
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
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


class AsyncClient(BaseClient[httpx2.AsyncClient]):
    _connect = httpx2.AsyncClient

    async def submit(
        self,
        prompt: str | Sequence[int] | None = None,
        *,
        images: Sequence[ImageSource] = (),
        idempotency_key: str | None = None,
        **fields: Unpack[JobFields],
    ) -> Job:
        return Job.load(
            await self._send(calls.submit_call(prompt, fields, idempotency_key, images))
        )

    async def get(self, job_id: str) -> Job:
        return Job.load(await self._send(Call("GET", job_path(job_id))))

    async def wait(self, job_id: str, timeout: float | None = None) -> Job:
        polls = self._long_polls(job_id, timeout)
        while not (job := Job.load(await self._send(next(polls)))).has_ended:
            pass
        return calls.raise_if_failed(job)

    async def cancel(self, job_id: str) -> Job:
        return Job.load(await self._send(Call("POST", job_path(job_id, "/cancel"))))

    async def delete(self, job_id: str) -> None:
        with calls.unless_gone():
            await self._send(Call("DELETE", job_path(job_id)))

    async def list(
        self,
        status: str | Sequence[str] = (),
        *,
        metadata: Mapping[str, Any] | None = None,
        search: str = "",
        limit: int | None = None,
    ) -> AsyncIterator[Job]:
        pages = calls.PageCursor(status, metadata, search, limit)
        for call in pages.calls():
            for job in pages.advance(await self._send(call)):
                yield job

    async def stream(
        self,
        job_id: str,
        after: int = 0,
        *,
        on_status: OnStatus | None = None,
        on_prompt: OnPrompt | None = None,
        deltas: bool = False,
    ) -> AsyncGenerator[Event, None]:
        cursor = calls.StreamCursor(job_id, after, self._policy, on_status, deltas, on_prompt)
        while True:
            failure: Failure = calls.early_end_error()
            try:
                async with self._http.stream(**cursor.reconnect()) as response:
                    if cursor.is_stream(response):
                        async for data in response.aiter_bytes():
                            for event in cursor.advance(data):
                                yield event
                    else:
                        await response.aread()
                        failure = response
            except httpx2.TransportError as error:
                failure = error
            if cursor.has_ended:
                return
            if isinstance(failure, httpx2.Response) and failure.status_code == 204:
                calls.raise_if_failed(await self.get(job_id))
                return
            await asyncio.sleep(cursor.retries.delay_after(failure))

    async def embed(
        self,
        inputs: Inputs,
        *,
        idempotency_key: str | None = None,
        **fields: Unpack[EmbeddingFields],
    ) -> Vectors:
        request = pooling.embedding(inputs, fields, idempotency_key)
        return pooling.read_vectors(await self._pool(request))

    async def rerank(
        self,
        query: str,
        documents: Documents,
        *,
        idempotency_key: str | None = None,
        **fields: Unpack[RerankFields],
    ) -> Ranking:
        request = pooling.reranking(query, documents, fields, idempotency_key)
        return pooling.read_ranking(await self._pool(request))

    async def _pool(self, request: pooling.PoolingRequest) -> dict[str, Any]:
        job_id = (await self._send(request.submit_call()))["id"]
        await self.wait(job_id)
        answer = pooling.completed(await self._send(request.get_call(job_id)))
        if not request.is_kept:
            await self.delete(job_id)
        return answer

    async def submit_batch(self, requests: Requests, **fields: Unpack[BatchFields]) -> Batch:
        with tempfile.TemporaryFile() as file:
            batches.write_requests(requests, file)
            uploaded = await self._send(batches.upload_call(file))
        return Batch.load(await self._send(batches.submit_call(uploaded["id"], fields)))

    async def get_batch(self, batch_id: str) -> Batch:
        return Batch.load(await self._send(batches.get_call(batch_id)))

    async def wait_batch(self, batch_id: str, timeout: float | None = None) -> Batch:
        for pause, call in batches.polls(batch_id, timeout):
            await asyncio.sleep(pause)
            if (batch := Batch.load(await self._send(call))).has_ended:
                break
        return batches.raise_if_failed(batch)

    async def pause_batch(self, batch_id: str) -> Batch:
        return Batch.load(await self._send(batches.steer_call(batch_id, "pause")))

    async def resume_batch(self, batch_id: str) -> Batch:
        return Batch.load(await self._send(batches.steer_call(batch_id, "resume")))

    async def cancel_batch(self, batch_id: str) -> Batch:
        return Batch.load(await self._send(batches.steer_call(batch_id, "cancel")))

    async def batch_results(self, batch_id: str) -> AsyncIterator[BatchResult]:
        for call in batches.result_calls(await self.get_batch(batch_id)):
            with tempfile.TemporaryFile() as file:
                await self._fetch(call, file)
                for result in batches.read_results(file):
                    yield result

    async def usage(self, **wanted: Unpack[admin.UsageFilter]) -> admin.UsageRows:
        return list(map(DailyUsage.load, (await self._send(admin.usage_call(wanted)))["data"]))

    async def current_key(self) -> ApiKey:
        return ApiKey.load(await self._send(admin.key_call("GET", "current")))

    async def list_keys(self) -> admin.Keys:
        return list(map(ApiKey.load, (await self._send(admin.key_call("GET")))["data"]))

    async def create_key(self, name: str, **limits: Unpack[admin.KeyFields]) -> ApiKey:
        return ApiKey.load(await self._send(admin.key_call("POST", None, {"name": name, **limits})))

    async def get_key(self, id_or_name: str) -> ApiKey:
        return ApiKey.load(await self._send(admin.key_call("GET", id_or_name)))

    async def update_key(self, id_or_name: str, **changes: Unpack[admin.KeyChanges]) -> ApiKey:
        return ApiKey.load(await self._send(admin.key_call("PATCH", id_or_name, changes)))

    async def revoke_key(self, id_or_name: str) -> ApiKey:
        return ApiKey.load(await self._send(admin.key_call("DELETE", id_or_name)))

    async def list_models(self) -> admin.Models:
        return list(map(Model.load, (await self._send(admin.list_models_call()))["data"]))

    async def add_model(self, model: str, **options: Any) -> Model:
        return Model.load(await self._send(admin.add_model_call({"model": model, **options})))

    async def load_model(self, name: str) -> Model:
        return Model.load(await self._send(admin.steer_model_call(name, "load")))

    async def unload_model(self, name: str) -> Model:
        return Model.load(await self._send(admin.steer_model_call(name, "unload")))

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _send(self, call: Call) -> Any:
        return calls.body_of(await self._fetch(call))

    async def _fetch(self, call: Call, file: IO[bytes] | None = None) -> httpx2.Response:
        retries = Retries(self._policy, call.deadline)
        while True:
            try:
                async with self._http.stream(call.method, call.path, **call.options) as response:
                    if file and response.is_success:
                        file.seek(0)
                        file.truncate()
                        async for data in response.aiter_bytes():
                            file.write(data)
                        file.seek(0)
                    else:
                        await response.aread()
            except httpx2.TransportError as error:
                await asyncio.sleep(retries.delay_after(error))
                continue
            if response.is_success:
                retries.succeeded()
                return response
            await asyncio.sleep(retries.delay_after(response))
