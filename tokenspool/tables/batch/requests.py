"""Each row's request: what the row says, filled in from the options."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenspool.client.images import with_images
from tokenspool.errors import StartError
from tokenspool.tables.batch.images import RowImages
from tokenspool.tables.batch.schema import Schema, schema_format
from tokenspool.tables.rows import Note, Places, Row

# The server's limits for one batch.
MAX_REQUESTS_PER_BATCH = 50_000
MAX_BYTES_PER_BATCH = 200 * 2**20
# Its limit for a line, less what goes around the body.
MAX_BYTES_PER_BODY = 32 * 2**20 - 100
JOBS, CHAT, RESPONSES = "/v1/jobs", "/v1/chat/completions", "/v1/responses"
# One limit, under the names that the routes give it.
TOKEN_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
NO_LIMIT = 0
# pandas writes a column of whole numbers as floats if it has a gap.
WHOLE_FIELDS = (*TOKEN_LIMIT_FIELDS, "min_tokens", "top_k", "seed", "n", "logprobs", "top_logprobs")
# A body starts with these, as a prompt does, so that bodies with one opening sort together.
PROMPT_FIELDS = ("model", "tools", "instructions", "messages", "input", "prompt")
# With it, a trial shows whether the model takes images.
BLANK_IMAGE = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAQAAAABbAUdZAAAADElEQVR42mNg"
    "GNwAAACgAAGO+7G0AAAAAElFTkSuQmCC"
)
ENCODER = json.JSONEncoder(separators=(",", ":"))


class RowRequest(NamedTuple):
    url: str
    body: str  # as JSON
    # Of all but the token limit, since an answer that ended by itself holds under a higher one.
    digest: str
    token_limit: int
    wants_json: bool


@dataclass(frozen=True)
class Options:
    fields: dict[str, Any]  # of a job
    system: str | None = None
    raw: bool = False
    schema: Schema | None = None
    images: RowImages | None = None  # if rows name some


class RequestMaker:
    def __init__(self, options: Options, name: str):
        self._name, self._raw, self._images = name, options.raw, options.images
        self._has_system, self._fields = bool(options.system), dict(options.fields)
        self._option_names = {name: f"--{name.replace('_', '-')}" for name in self._fields}
        parts = [options.system, options.schema.instruction if options.schema else None]
        self._system = "\n\n".join(filter(None, parts))
        if options.schema:
            self._fields["response_format"] = schema_format(options.schema.definition)
            self._option_names["response_format"] = "--schema"
        self._remarks = defaultdict[str, Places](Places)
        self._has_chats = self._names_models = False
        self.rows = self.prompts = 0

    def pair(self, rows: Iterable[Row], note: Note) -> Iterator[tuple[Row, RowRequest | None]]:
        """Yield each row with its request, and then name the rows that need a remark."""
        self.rows = self.prompts = 0
        self._remarks.clear()
        for row in rows:
            self.rows += 1
            if row.body is None and not (row.prompt or row.images):
                self._remarks["Skipped, for want of a prompt"].add(row.place)
                yield row, None
                continue
            for name in row.gaps:
                self._remarks[f"{{{name}}} is empty, and the prompt goes without it"].add(row.place)
            self.prompts += 1
            yield row, self._request(row)
        if not self.prompts:
            raise StartError(f"{self._name} has no prompts")
        for remark, places in self._remarks.items():
            note(f"{remark}: {places}.")

    def trial(self) -> dict[str, Any] | None:
        """Return a job that has only the options, if they are for one model that can judge them."""
        if self._names_models and "model" not in self._fields:
            return None
        prompt = prompt_fields("Hello", self._system, raw=not self._has_chats)
        if self._images:
            prompt["messages"] = with_images(prompt["messages"], [BLANK_IMAGE])
        return prompt | self._fields if self._fields or self._has_chats else None

    def _request(self, row: Row) -> RowRequest:
        body, where, inline_bytes = (
            self._filled(row, self._own(row)),
            f"{self._name}, {row.place}",
            0,
        )
        if self._images and row.images:
            if not (row.prompt or self._system):
                raise StartError(f'{where}: say what to do, as in --template "Describe the image."')
            names, sizes = zip(
                *(self._images.name(each, where) for each in row.images), strict=True
            )
            body["messages"], inline_bytes = with_images(body["messages"], names), sum(sizes)
        body = {name: body.pop(name) for name in PROMPT_FIELDS if name in body} | dict(
            sorted(body.items())
        )
        name = next((name for name in TOKEN_LIMIT_FIELDS if name in body), "")
        is_limit = type(body.get(name)) is int and 0 < body[name] < 2**63 and len(body) > 1
        limit = body.pop(name) if is_limit else NO_LIMIT
        text = ENCODER.encode(body)
        digest = hashlib.sha256(f"{row.url} {text}".encode()).hexdigest()[:24]
        if limit:
            text = f'{text[:-1]},"{name}":{limit}}}'
        if len(text) + inline_bytes > MAX_BYTES_PER_BODY:
            raise StartError(f"{where}: it is over {MAX_BYTES_PER_BODY:,} bytes")
        form = body.get("response_format") or _object(body.get("text")).get("format")
        return RowRequest(row.url, text, digest, limit, _object(form).get("type", "text") != "text")

    def _own(self, row: Row) -> dict[str, Any]:
        """Return what the row asks, after the system message."""
        if row.body is None:
            self._has_chats |= not self._raw
            return self._prompt(row.prompt, self._raw)
        body = {name: value for name, value in row.body.items() if value is not None}
        for name in WHOLE_FIELDS:
            if isinstance(value := body.get(name), float) and value.is_integer():
                body[name] = int(value)
        self._names_models |= "model" in body
        if self._raw and ("messages" in body or row.url == RESPONSES):
            self._remarks["--raw does not apply to a chat"].add(row.place)
        if not self._system:
            return body
        if row.url == RESPONSES:
            return body | {"instructions": self._after_system(body.get("instructions"))}
        if isinstance(messages := body.get("messages"), list):
            first = _object(messages[0] if messages else None)
            # Many chat templates take only one system message.
            joins = first.get("role") in ("system", "developer") and _is_text(first.get("content"))
            content = self._after_system(first["content"] if joins else None)
            return body | {"messages": [{"role": "system", "content": content}, *messages[joins:]]}
        if _is_text(body.get("prompt")) and (row.url == JOBS or not self._has_system):
            prompt = self._prompt(body.pop("prompt"), self._raw or row.url != JOBS)
            return body | prompt
        option = "--system" if self._has_system else "--schema"
        raise StartError(
            f"{self._name}, {row.place}: {option} cannot apply to this request to {row.url}."
            " Give it messages, or leave the option out."
        )

    def _prompt(self, text: str, raw: bool) -> dict[str, Any]:
        return prompt_fields(self._after_system(text) if raw else text, self._system, raw)

    def _after_system(self, text: Any) -> str:
        return "\n\n".join(str(each) for each in (self._system, text) if each)

    def _filled(self, row: Row, body: dict[str, Any]) -> dict[str, Any]:
        """Fill a body from the options. Only --model overrides, for another server's files."""
        for name, value in self._fields.items():
            if row.body is None or name == "model":
                body[name] = value
            elif _sets(body, name):
                remark = f"The row's own setting holds over {self._option_names[name]}"
                self._remarks[remark].add(row.place)
            else:
                body |= _spelled(name, value, row.url, body)
        return body


def prompt_fields(text: str, system: str | None, raw: bool) -> dict[str, Any]:
    if raw:
        return {"prompt": text}
    first = [{"role": "system", "content": system}] if system else []
    return {"messages": [*first, {"role": "user", "content": text}]}


def batch_line(custom_id: str, body: str) -> bytes:
    return f'{{"custom_id":"{custom_id}","body":{body}}}\n'.encode()


def _sets(body: dict[str, Any], name: str) -> bool:
    if name == "max_tokens":
        return any(each in body for each in TOKEN_LIMIT_FIELDS)
    return name in body or (name == "response_format" and "format" in _object(body.get("text")))


def _spelled(name: str, value: Any, url: str, body: dict[str, Any]) -> dict[str, Any]:
    """Return an option as the fields that a route has for it."""
    if url == CHAT and name == "logprobs":
        return {"logprobs": True, "top_logprobs": value}
    if url == RESPONSES and name == "logprobs":
        return {"include": ["message.output_text.logprobs"], "top_logprobs": value}
    if url == RESPONSES and name == "max_tokens":
        return {"max_output_tokens": value}
    if url == RESPONSES and name == "response_format":
        form = {"type": value["type"], **value.get("json_schema", {})}
        return {"text": _object(body.get("text")) | {"format": form}}
    return {name: value}


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _is_text(value: Any) -> bool:
    return isinstance(value, str)
