"""The cases. Each takes a size, and gives our way to do that much and the floor's or peer's."""

import base64
import csv
import io
import json
import random
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import openpyxl
from llguidance import LLMatcher, LLTokenizer
from PIL import Image
from playwright.sync_api import sync_playwright
from tokenizers import Tokenizer

from benchmarks.calls.free import VECTOR
from benchmarks.rig import TOKENSPOOL, clean_environment
from scripts.install_programs import find_program
from tokenspool import Client
from tokenspool.client.calls import Call
from tokenspool.web.page.routes import FILES

Run = Callable[[], object]
Pair = tuple[Run, Run]
WORDS = " ".join(topics.values()).split()
CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]


class Case(NamedTuple):
    name: str
    floor: str
    prepare: Callable[[int], Pair]
    sizes: tuple[int, ...] = (1,)


class Server:
    def __init__(self, url: str):
        self.url, self._connection = url, HTTPConnection(url.removeprefix("http://"))
        self._used_at = 0.0

    def send(self, path: str, body: bytes | None = None) -> bytes:
        if time.monotonic() - self._used_at > 1:  # The server may have closed it.
            self._connection.close()
        self._used_at, headers = time.monotonic(), {"Content-Type": "application/json"}
        self._connection.request("POST" if body else "GET", path, body, headers)
        answer = (response := self._connection.getresponse()).read()
        if response.status >= 300:
            raise RuntimeError(f"{self.url}{path} answered {response.status}: {answer[:300]!r}")
        return answer

    def post(self, path: str, **body: Any) -> Callable[[], bytes]:
        return partial(self.send, path, json.dumps({"model": "m"} | body).encode())

    def chat(self, **body: Any) -> Callable[[], bytes]:
        return self.post(CHAT, **{"messages": HI, "max_tokens": 1} | body)


def text(words: int) -> str:
    """Take a passage of Python's manual, which starts again when it runs out."""
    start = random.randrange(len(WORDS))
    return " ".join(WORDS[n % len(WORDS)] for n in range(start, start + words))


def new_schema(fields: int) -> dict[str, Any]:
    kinds = [{"type": "string"}, {"type": "number"}, {"enum": ["low", "high"]}, {"type": "boolean"}]
    named = {f"f{uuid.uuid4().hex[:8]}": kinds[n % 4] for n in range(fields)}
    return {"type": "object", "properties": named, "required": [*named]}


def dialects(ours: Server, other: Server, tokenizer: Tokenizer | None = None) -> Iterator[Case]:
    """The size is the words of the prompt, and the tokens of the answer.

    With a tokenizer, the floor is that and the bare route at `other`. Else `other` is a peer.
    """

    def prepare(path: str, stream: bool, size: int) -> Pair:
        prompt, most = text(size), {"max_tokens": size}
        chat = {"messages": [{"role": "user", "content": prompt}]}
        special: dict[str, dict[str, Any]] = {
            "/v1/completions": {"prompt": prompt} | most,
            "/v1/responses": {"input": prompt, "max_output_tokens": size},
            "/api/chat": chat | {"options": {"num_predict": size}},
        }
        body = {"stream": stream} | special.get(path, chat | most)
        if not tokenizer:
            return ours.post(path, temperature=0, **body), other.post(path, temperature=0, **body)
        encode, bare = tokenizer.encode_batch_fast, other.post("/", **body | most)

        def theirs() -> object:
            return encode([prompt]), bare()

        if path == "/v1/jobs" and not stream:
            submit = ours.post(path, **body)
            return lambda: ours.send(f"{path}/{json.loads(submit())['id']}?wait=60"), theirs
        if path.startswith("/v2/"):
            path, body = path + "_stream" * stream, {"text_input": prompt, "stream": stream} | most
        return ours.post(path, **body), theirs

    paths = [CHAT, "/v1/completions", "/v1/responses", "/v1/messages"]
    floor, sizes = ("tokenizer, Flask", (1, 500, 5000)) if tokenizer else ("the peer", (1, 32))
    for path in [*paths, "/api/chat", "/v1/jobs", "/v2/models/m/generate"] if tokenizer else paths:
        for stream in (False, True):
            yield Case(path + ", streamed" * stream, floor, partial(prepare, path, stream), sizes)


def grammars(ours: Server, peer: Server | None = None) -> Iterator[Case]:
    """The size is a schema's fields, or the tools, which have four each."""

    def prepare(choice: str, is_new: bool, size: int) -> Pair:
        def schemas() -> list[dict[str, Any]]:
            return [new_schema(4) for _ in range(size)] if choice else [new_schema(size)]

        def ask(server: Server | None) -> object:
            each = schemas() if is_new else known
            if not server:
                grammar = LLMatcher.grammar_from_json_schema({"anyOf": each})
                return LLMatcher(LLTokenizer("byte"), grammar).compute_bitmask()
            if choice:
                functions = [{"name": f"t{n}", "parameters": s} for n, s in enumerate(each)]
                tools = [{"type": "function", "function": each} for each in functions]
                return server.chat(tools=tools, tool_choice=choice)()
            named = {"name": "answer", "schema": each[0]}
            return server.chat(response_format={"type": "json_schema", "json_schema": named})()

        known = schemas()
        return partial(ask, ours), partial(ask, peer)

    for choice in ("",) if peer else ("", "auto", "required"):
        # A model that may choose freely has no grammar to compile.
        for when in ("new",) if choice == "auto" else ("known", "new"):
            name = f"{when} tools, {choice}" if choice else f"{when} schema"
            case = partial(prepare, choice, when == "new")
            yield Case(name, "the peer" if peer else "llguidance", case, (1, 10, 100))


def inputs(ours: Server, tokenizer: Tokenizer) -> Iterator[Case]:
    def chat(turns: int, words: int) -> Pair:
        said = [text(words) for _ in range(turns)]
        roles = ("user", "assistant")
        messages = [{"role": roles[n % 2], "content": each} for n, each in enumerate(said)]
        return ours.chat(messages=messages), partial(tokenizer.encode_batch_fast, ["".join(said)])

    def image(megapixels: int) -> Pair:
        size = (side := int((megapixels * 1e6) ** 0.5), side)
        Image.effect_noise(size, 12).convert("RGB").save(file := io.BytesIO(), "JPEG")

        def ask() -> bytes:  # What follows a JPEG's end makes it a new file.
            data = base64.b64encode(file.getvalue() + uuid.uuid4().bytes).decode()
            part = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{data}"}}
            return ours.chat(messages=[{"role": "user", "content": [part]}])()

        return ask, lambda: Image.open(file).load()

    def pooled(task: str, form: str, count: int) -> Pair:
        texts, numbers = [text(100) for _ in range(count)], VECTOR.tolist() * (form == "float")
        embed = ours.post("/v1/embeddings", model=task, input=texts, encoding_format=form)
        rank = ours.post("/v1/rerank", model=task, query=text(8), documents=texts)
        floor = lambda: (tokenizer.encode_batch_fast(texts), json.dumps([numbers] * count))  # noqa: E731
        return embed if task == "embed" else rank, floor

    yield Case("a prompt's words", "tokenizer", partial(chat, 1), (6_500, 65_000, 500_000))
    yield Case("a chat's turns", "tokenizer", lambda turns: chat(turns, 40), (11, 101, 1001))
    yield Case("an image's megapixels", "Pillow", image, (1, 12, 40))
    for task, form in (("embed", "float"), ("embed", "base64"), ("rerank", "")):
        case = partial(pooled, task, form)
        yield Case(f"texts to {task} {form}".strip(), "tokenizer, json", case, (1, 100, 1000))


def lists(ours: Server, bare: Server) -> Iterator[Case]:
    """The size is the jobs in Redis. A search for a word that none has must read them all."""

    def search(jobs: int) -> Pair:
        while missing := min(jobs - len(said), 2000):
            said.extend(prompts := [text(50) for _ in range(missing)])
            ours.post("/v1/completions", prompt=prompts, max_tokens=20)()
        stored = json.dumps([{"prompt": each, "text": " word" * 20} for each in said])
        return partial(ours.send, "/v1/jobs?search=zebra"), lambda: [
            job for job in json.loads(stored) if "zebra" in " ".join(job.values()).lower().split()
        ]

    def prepare(path: str, size: int) -> Pair:
        return partial(ours.send, path), partial(bare.send, f"/{len(ours.send(path))}")

    said: list[str] = []
    yield Case("a search's jobs", "a loop", search, (50, 500, 5000))
    for path in ("/v1/jobs", "/v1/models", "/v1/status", "/v1/usage", "/metrics"):
        yield Case(path, "bare Flask", partial(prepare, path))


def page(ours: Server, bare: Server) -> Iterator[Case]:
    """The size is a round trip's milliseconds. The floor is as many bytes in one file."""

    def load(url: str, delay: int, is_known: bool) -> float:
        with browser.new_context() as context:
            tools = context.new_cdp_session(tab := context.new_page())
            rates = {"downloadThroughput": -1, "uploadThroughput": -1, "offline": False}
            tools.send("Network.enable")
            tools.send("Network.emulateNetworkConditions", {"latency": delay} | rates)
            for each in [url, "about:blank"] * is_known + [url]:
                tab.goto(each)
            timing = tab.evaluate("performance.getEntriesByType('navigation')[0].toJSON()")
            return float(timing["domContentLoadedEventEnd"] / 1000)

    def prepare(is_known: bool, delay: int) -> Pair:
        timed = partial(load, delay=delay, is_known=is_known)
        return partial(timed, ours.url), partial(timed, f"{bare.url}/{size}")

    size = sum(each.stat().st_size for each in FILES.rglob("*.*"))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_program("chromium"))
        for visit in ("first", "later"):
            case = partial(prepare, visit == "later")
            yield Case(f"the page's {visit} load", "one file", case, (10, 100))


def run(*command: str | Path) -> None:
    if (done := subprocess.run(command, capture_output=True, env=clean_environment())).returncode:
        raise RuntimeError(f"{command} failed: {done.stderr.decode()}")


def commands(ours: Server, redis_url: str, model: str) -> Iterator[Case]:
    """The floor starts Python, and imports the one library that the command cannot do without."""

    def prepare(line: str, floor: str, size: int) -> Pair:
        return partial(run, *TOKENSPOOL, *line.split()), partial(run, sys.executable, "-c", floor)

    job = json.loads(ours.post("/v1/jobs", prompt="Hi", max_tokens=500)())["id"]
    served = "submit Hi --job-model m --max-tokens 500", "status", "jobs", "usage", "models list"
    lines = [f"{each} --url {ours.url}" for each in (*served, f"stream {job}")]
    lines += [f"keys list --redis-url {redis_url}", f"plan {model} --memory 24GiB"]
    for line in ["--help", *lines]:
        library = {"--help": "argparse", "keys": "redis", "plan": "torch"}.get(line.split()[0])
        floor = f"import {library or 'httpx2'}"
        yield Case(f"tokenspool {line.split()[0]}", floor, partial(prepare, line, floor))


def batches(ours: Server, folder: Path) -> Iterator[Case]:
    """The size is the rows. The floor reads the table, and writes it with one more column."""

    def write(path: Path, rows: list[Any]) -> None:
        if path.suffix == ".csv":
            with path.open("w") as file:
                return csv.writer(file).writerows(rows)
        sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
        for row in rows:
            sheet.append(row)
        return book.save(path)

    def floor(path: Path) -> None:
        with path.open() as file:
            is_csv = path.suffix == ".csv"
            rows = csv.reader(file) if is_csv else openpyxl.open(path).worksheets[0].values
            write(path.with_stem("floor"), [[*row, " word" * 20] for row in rows])

    def command(path: Path) -> None:
        options = "--column", "body", "--max-tokens", "20", "--job-model", "m", "--url", ours.url
        run(*TOKENSPOOL, "batch", path, "--out", path.with_stem(uuid.uuid4().hex), *options)

    def page(only_previews: bool, path: Path) -> None:
        with Client(ours.url) as client, path.open("rb") as file:
            form = {"data": {"purpose": "table"}, "files": {"file": (path.name, file)}}
            file_id = client.send(Call("POST", "/v1/files", form))["id"]
            asked = {"file_id": file_id, "column": "body", "max_tokens": 20}
            ours.post("/v1/tables/preview", **asked)()
            if not only_previews:
                batch = json.loads(ours.post("/v1/tables/batches", **asked)())["id"]
                while not client.get_batch(batch).has_ended:
                    time.sleep(0.05)
                ours.send(f"/v1/tables/batches/{batch}/results")

    def prepare(way: Callable[[Path], None], kind: str, rows: int) -> Pair:
        table = [["id", "body", "price"], *([n, f"Note: {text(30)}", n / 4] for n in range(rows))]
        write(path := folder / f"table.{kind}", table)
        return partial(way, path), partial(floor, path)

    ways = {"batch": command, "preview": partial(page, True), "page's batch": partial(page, False)}
    for name, way in ways.items():
        for kind, library in (("csv", "csv"), ("xlsx", "openpyxl")):
            yield Case(f"{name}, {kind}", library, partial(prepare, way, kind), (10, 1000, 10_000))  # type: ignore[arg-type]
