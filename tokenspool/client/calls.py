"""The client's requests and what their responses mean, apart from how they are sent."""

import json
import math
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import httpx2

from tokenspool.client.data import End, Event, Job, JobFields, Token
from tokenspool.client.errors import ApiError, JobFailedError, WaitTimeoutError
from tokenspool.client.images import ImageSource, with_images
from tokenspool.client.retries import Retries, RetryPolicy, unexpected_response

Connection = TypeVar("Connection", httpx2.Client, httpx2.AsyncClient)
OnStatus = Callable[[str | None, int | None], object]
OnPrompt = Callable[[int, int], object]

DEFAULT_URL = "http://127.0.0.1:8000"
CONNECT_TIMEOUT = 5.0
# Below the idle limit of common proxies.
MAX_LONG_POLL_SECONDS = 20.0
MAX_JOBS_PER_PAGE = 100


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    options: dict[str, Any] = field(default_factory=dict)  # for httpx2
    deadline: float = math.inf


class BaseClient(Generic[Connection]):
    _connect: type[Connection]

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        patience: float = 600,
        first_patience: float = 10,
        stall: float = 30,
        **http_options: Any,
    ):
        """Make a client. `url` and `api_key` default to TOKENSPOOL_URL and TOKENSPOOL_API_KEY.

        A request is tried again for `patience` seconds, or for `first_patience` while the server
        has never been reached. A connection that is silent for `stall` seconds is dropped.
        Other options, such as `verify` or `proxy`, go to httpx2.
        """
        base = _base_url(url or os.environ.get("TOKENSPOOL_URL") or DEFAULT_URL)
        headers = dict(http_options.pop("headers", {}))
        if key := (api_key or os.environ.get("TOKENSPOOL_API_KEY", "")).strip():
            if not (key.isascii() and key.isprintable()):
                raise ValueError("The API key has characters that a header cannot hold.")
            headers["Authorization"] = f"Bearer {key}"
        self.url = str(base.copy_with(userinfo=b"")).rstrip("/")
        self._stall = stall
        self._policy = RetryPolicy(self.url, patience, min(patience, first_patience))
        options: dict[str, Any] = {
            "timeout": httpx2.Timeout(stall, connect=CONNECT_TIMEOUT),
            # Each open stream holds a connection, and must not keep a cancel waiting for one.
            "limits": httpx2.Limits(max_connections=None, max_keepalive_connections=20),
            # A proxy in the environment cannot reach this machine's loopback.
            "trust_env": base.host not in ("127.0.0.1", "localhost", "::1"),
            **http_options,
        }
        self._http: Connection = self._connect(base_url=base, headers=headers, **options)

    def _long_polls(self, job_id: str, timeout: float | None) -> Iterator[Call]:
        """Yield one long poll after another, and raise when `timeout` has passed."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            seconds = max(0, min(MAX_LONG_POLL_SECONDS, deadline - time.monotonic()))
            limit = httpx2.Timeout(seconds + self._stall, connect=CONNECT_TIMEOUT)
            options = {"params": {"wait": f"{seconds:.3f}"}, "timeout": limit}
            yield Call("GET", job_path(job_id), options, deadline)
            if time.monotonic() >= deadline:
                raise WaitTimeoutError(f"{job_id} did not end within {timeout} s. It goes on.")


def _base_url(url: str) -> httpx2.URL:
    try:
        base = httpx2.URL(url.strip() if "://" in url else f"http://{url.strip()}")
    except httpx2.InvalidURL as error:
        raise ValueError(f"The server's URL is not valid: {error}") from error
    if base.scheme not in ("http", "https") or not base.host or (base.port or 0) > 65535:
        raise ValueError(f"The server's URL must look like {DEFAULT_URL}.")
    # The base URL that OpenAI's client takes is as good.
    return base.copy_with(path=base.path.rstrip("/").removesuffix("/v1") or "/")


def in_path(given_id: str) -> str:
    """Escape an id for a path, where an empty one, or one of dots, would name another route."""
    return quote(given_id.strip() or " ", safe="").replace(".", "%2E")


def job_path(job_id: str, action: str = "") -> str:
    return f"/v1/jobs/{in_path(job_id)}{action}"


@contextmanager
def unless_gone() -> Iterator[None]:
    """Pass over a job that is not there, as it is not when a delete is tried again."""
    try:
        yield
    except ApiError as error:
        if error.code != "job_not_found":
            raise


def create_call(path: str, body: Mapping[str, Any], idempotency_key: str | None = None) -> Call:
    """Build a POST with an idempotency key, so that its retries make only one job or batch."""
    key = quote(idempotency_key or uuid.uuid4().hex)
    headers = {"Idempotency-Key": key, "Content-Type": "application/json"}
    given = {name: value for name, value in body.items() if value is not None}
    return Call("POST", path, {"content": json.dumps(given), "headers": headers})


def submit_call(
    prompt: str | Sequence[int] | None,
    fields: JobFields,
    key: str | None,
    images: Sequence[ImageSource] = (),
) -> Call:
    if images:
        if not isinstance(prompt, str | None):
            raise TypeError("Images need a chat, so the prompt must be text and not token ids.")
        asked = [{"role": "user", "content": prompt}] if prompt else []
        chat = with_images([*(fields.get("messages") or ()), *asked], images)
        prompt, fields = None, fields | {"messages": chat}
    return create_call("/v1/jobs", {"prompt": prompt, **fields}, key)


def body_of(response: httpx2.Response) -> Any:
    try:
        return response.json() if response.content else None
    except ValueError:
        raise unexpected_response(response) from None


def raise_if_failed(job: Job) -> Job:
    if job.error:
        raise JobFailedError(job.id, job.error)
    return job


class PageCursor:
    """A place in the list of jobs."""

    def __init__(
        self,
        status: str | Sequence[str],
        metadata: Mapping[str, Any] | None,
        search: str,
        limit: int | None,
    ):
        self._remaining = math.inf if limit is None else limit
        self._query = {"status": status if isinstance(status, str) else ",".join(status)}
        if search:
            self._query["search"] = search
        for name, value in (metadata or {}).items():
            self._query[f"metadata.{name}"] = value if isinstance(value, str) else json.dumps(value)

    def calls(self) -> Iterator[Call]:
        while self._remaining > 0:
            query = {**self._query, "limit": min(self._remaining, MAX_JOBS_PER_PAGE)}
            yield Call("GET", "/v1/jobs", {"params": query})

    def advance(self, page: dict[str, Any]) -> list[Job]:
        jobs = [Job.load(each) for each in page["data"]]
        self._remaining = self._remaining - len(jobs) if page["has_more"] else 0
        if page["has_more"]:  # A page may be empty, if nothing that the server read matched.
            self._query["after"] = page.get("next_after") or jobs[-1].id
        return jobs


class StreamCursor:
    """A place in a job's stream, which outlasts each connection."""

    def __init__(
        self,
        job_id: str,
        after: int,
        policy: RetryPolicy,
        on_status: OnStatus | None,
        deltas: bool = False,
        on_prompt: OnPrompt | None = None,
    ):
        self._job_id = job_id
        self._deltas = deltas
        self._after = after
        self._on_status, self._on_prompt = on_status, on_prompt
        self._partial = b""
        self.retries = Retries(policy)
        self.has_ended = False

    def reconnect(self) -> dict[str, Any]:
        """Return the request that resumes the stream, and drop any half line, which comes again."""
        self._partial = b""
        query = {"format": "ndjson", "after": self._after} | (
            {"deltas": "true"} if self._deltas else {}
        )
        return {"method": "GET", "url": job_path(self._job_id, "/stream"), "params": query}

    def is_stream(self, response: httpx2.Response) -> bool:
        if response.status_code == 200 and "ndjson" not in response.headers.get("Content-Type", ""):
            raise unexpected_response(response)
        return response.status_code == 200

    def advance(self, data: bytes) -> Iterator[Event]:
        """Yield the new events that `data` completes, and move past them."""
        *lines, self._partial = (self._partial + data).split(b"\n")
        for event in map(json.loads, filter(None, lines)):
            self.retries.succeeded()
            kind = event["event"]
            if self._on_prompt and (prompt := event.get("prompt_progress")):
                self._on_prompt(prompt["processed"], prompt["total"])
            if kind == "status" and self._on_status:
                self._on_status(event["status"], event["queue_position"])
            elif kind == "error":
                code = event["error"]["code"]
                status = 404 if code == "job_not_found" else 409
                raise ApiError(status, code, event["error"]["message"])
            elif kind in ("token", "end") and event["id"] > self._after:
                self._after, self.has_ended = event["id"], kind == "end"
                yield End.load(event) if self.has_ended else Token.load(event)
                if event.get("error"):
                    raise JobFailedError(self._job_id, event["error"])


def early_end_error() -> httpx2.TransportError:
    return httpx2.ReadError("the stream stopped before the job's end")
