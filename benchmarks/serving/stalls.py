"""What the largest requests cost everyone else: the API's stalls and memory, and Redis's stalls."""

import json
import random
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from benchmarks.calls.free import serve_bare
from benchmarks.rig import Rig, wait_for
from benchmarks.serving.chat_worker import MODEL
from benchmarks.serving.extremes import URL, Request, extremes
from benchmarks.serving.stage import report
from tokenspool import Client
from tokenspool.client.calls import Call
from tokenspool.web.http.request.body import MAX_BODY_BYTES

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
USER = {"role": "user", "content": "hi"}
SCORED = {"messages": [USER], "logprobs": True, "top_logprobs": 20}
# Of the document's hundreds of kinds of large request, as many as take about a minute.
KINDS_DRAWN = 60
MAX_KEPT_BYTES = 2**16
Case = tuple[str, Callable[[], object]]


class Sender:
    def __init__(self, url: str):
        self._address = url.removeprefix("http://")
        self._api = Client(url, patience=0)

    def get(self, path: str) -> Any:
        return self._api.send(Call("GET", path))

    def send(self, request: Request) -> bytes:
        """Return the start of the answer. A job that it made is then read, sought and erased."""
        with closing(HTTPConnection(self._address, timeout=300)) as connection:
            headers = {"Content-Type": request.content_type, "Idempotency-Key": str(time.time())}
            connection.request(request.method, request.path, request.body, headers)
            response = connection.getresponse()
            start = response.read(MAX_KEPT_BYTES)
            while response.read(2**20):
                pass
        if response.status >= 500:
            raise RuntimeError(f"{request.path[:50]} answered {response.status}: {start[:300]!r}")
        if request.body and (job_id := response.getheader("X-Job-Id")):
            for method, path in (
                ("GET", f"/{job_id}?wait=60"),
                ("GET", ""),
                ("GET", "?search=absent"),
                ("DELETE", f"/{job_id}"),
            ):
                self.send(Request(method, f"/v1/jobs{path}"))
        return start

    def post(self, path: str, **body: Any) -> bytes:
        answer = self.send(Request("POST", path, json.dumps(body).encode()))
        if answer.startswith(b'{"error"'):
            raise RuntimeError(f"{path} refused: {answer!r}")
        return answer

    def run_batch(self, endpoint: str, **body: Any) -> None:
        batch = self._api.submit_batch([body], endpoint=endpoint)
        output = self._api.wait_batch(batch.id, 300).output_file_id
        self.send(Request("GET", f"/v1/files/{output}/content"))


def stalls(rig: Rig, scale: float) -> None:
    """The API archives and traces every job meanwhile.

    `scale` is of how many kinds of request are drawn. At 10 none is left out.
    """
    redis = rig.redis("--slowlog-log-slower-than", "2000")
    rig.worker(
        "--concurrency", "32", program=(sys.executable, "-m", "benchmarks.serving.chat_worker")
    )
    rig.worker("--task", "embed", program=(sys.executable, "-m", "tests.scripted_worker"))
    rig.program = (sys.executable, "-m", "benchmarks.serving.watched_api")
    archive = "--database-url", f"sqlite:///{rig.folder}/archive.db", "--archive-after", "0"
    api = rig.api(*archive, env={"OTEL_EXPORTER_OTLP_ENDPOINT": serve_bare(rig)})
    client = Sender(api.url)
    wait_for(lambda: len(client.get("/v1/workers")["data"]) == 2)
    document, status = client.get("/openapi.json"), Path(f"/proc/{api.family()[1].pid}/status")
    client.post(CHAT, messages=[USER], max_tokens=1)
    found: list[tuple[float, float, float, str]] = []
    for name, case in [*_known_cases(client), *_drawn_cases(client, document, scale)]:
        seen = len(api.output)
        redis.client.slowlog_reset()
        status.with_name("clear_refs").write_text("5")  # It resets the peak.
        case()
        client.get("/health")
        stall = max(map(float, re.findall(r"stall (\S+)", api.output[seen:])), default=0)
        peak = int(re.findall(r"VmHWM:\s+(\d+)", status.read_text())[0]) / 1024
        held = max((each["duration"] for each in redis.client.slowlog_get(128)), default=0) / 1000
        found.append((stall, peak, held, name))
        print(f"{stall:.2f} s, {peak:4.0f} MiB, Redis {held:3.0f} ms: {name}", file=sys.stderr)
    rows = (
        ("Longest stall of the API's loop", "{:.2f} CPU s", "0.2"),
        ("The API's peak memory", "{:.0f} MiB", "Its cap, 1,024"),
        ("Longest command in Redis", "{:.0f} ms", "20"),
    )
    for column, (what, figure, target) in enumerate(rows):
        worst, name = max((each[column], each[3]) for each in found)
        report(
            f"{what}, over {len(found)} large requests", f"{figure.format(worst)}: {name}", target
        )


def _known_cases(client: Sender) -> Iterator[Case]:
    """Yield the requests that are beyond a limit, and those whose work is a product of parts."""
    for name, head, item, tail in (
        ("8 million ids", b'{"prompt":[', b"1,", b"1]}"),
        ("a million biases", b'{"logit_bias":{', b'"123456":-100.0,', b'"1":1}}'),
        ("600,000 parts", b'{"messages":[{"content":[', b'{"type":"text","text":""},', b"1]}]}"),
    ):
        body = head + item * ((MAX_BODY_BYTES - 99) // len(item)) + tail
        yield name, partial(client.send, Request("POST", "/v1/jobs", body))
    scored = SCORED | {"n": 16, "max_tokens": 800}
    yield "a batch line: 16 choices, 20 logprobs", partial(client.run_batch, CHAT, **scored)
    post, ids = client.post, list(range(1000, 8700))
    yield "a batch line: 2,048 jobs", partial(client.run_batch, COMPLETIONS, prompt=["a"] * 2048)
    long = [USER | {"content": "a word " * 18_000}]
    yield "128 choices of a long chat", partial(post, CHAT, messages=long, n=128, max_tokens=1)
    for stream in (False, True):
        echo = partial(post, COMPLETIONS, prompt=[ids, ids], echo=True, logprobs=20, stream=stream)
        yield f"echo with 20 logprobs, stream {stream}", echo
    for what, text in (("words", "a word " * 140_000), ("emoji", "😀" * 1_300_000)):
        body = json.dumps({"prompt": text}).encode()
        yield (
            f"a text of {what} to tokenize",
            partial(client.send, Request("POST", "/tokenize", body)),
        )
    texts = {"input": ["a word " * 100] * 2048, "truncation": "auto"}
    yield "2,048 texts to embed", partial(post, "/v1/embeddings", **texts)
    asked = {"input": "hi", "top_logprobs": 20, "max_output_tokens": 8000, "stream": True}
    yield "a response's stream with 20 logprobs", partial(post, "/v1/responses", **asked)


def _drawn_cases(client: Sender, document: dict[str, Any], scale: float) -> Iterator[Case]:
    every = extremes(document, MODEL.name.id)
    random.Random(0).shuffle(every)
    kinds = list({each.kind: each for each in every if each.part != URL}.values())
    for each in kinds[: int(scale * KINDS_DRAWN)]:
        yield f"{each.route} {each.part.lstrip('.')}", lambda at=each.at: client.send(at(1))  # type: ignore[misc]
