"""A tokenizer's `response_template`, which is transformers' description of a model's output."""

import re
from dataclasses import dataclass
from typing import Any

import regex

from tokenspool.tasks.jobs.view import CallSyntax, ThinkingSyntax
from tokenspool.web.chat.turn.formats import ReasoningFormat
from tokenspool.web.chat.turn.values import CONTENT_PARSERS, NAMED_CALL, UNREADABLE
from tokenspool.web.http.services.chat_template import REASONING_FIELDS

DECODER_KEYS = ("content", "content_args", "transform", "transform_each")


@dataclass(frozen=True)
class ResponseTemplate:
    """The patterns of a template's reasoning, answer and calls. A part that it lacks is empty."""

    thinking: ThinkingSyntax
    ignored: str
    calls: CallSyntax
    reasoning: ReasoningFormat | None  # for grammars, if its tags are given as text


def read_response_template(described: Any) -> ResponseTemplate | None:
    """Translate a template, or return None if there is none that can be followed."""
    try:
        return _read(described) if described.get("version", 1) == 1 else None
    except UNREADABLE:
        return None


def _read(described: dict[str, Any]) -> ResponseTemplate:
    fields = described["fields"]
    thought: Any = next((fields[name] for name in REASONING_FIELDS if name in fields), {})
    thinking: ThinkingSyntax = {}
    if (start := _anchor(thought, "open")) and (end := _anchor(thought, "close")):
        thinking = {"open": start, "close": end, "repeats": True}
    tags = [thought.get("open"), thought.get("close")]
    reasoning = ReasoningFormat(*tags) if all(isinstance(tag, str) for tag in tags) else None
    answer = fields.get("content", {})
    markup = [_anchor(answer, "open"), _anchor(answer, "close"), _anchor(described, "start_anchor")]
    ignored = "|".join(f"(?:{each})" for each in markup if each)
    return ResponseTemplate(thinking, ignored, _calls(fields.get("tool_calls", {})), reasoning)


def _calls(field: dict[str, Any]) -> CallSyntax:
    start, end = _anchor(field, "open"), _anchor(field, "close")
    if not start or field.get("content", "text") not in CONTENT_PARSERS:
        return {}
    shape = field.get("transform", {})
    if field.get("content") == "json" and not field.get("content_args") and isinstance(shape, dict):
        # Plain JSON need not wait for its end.
        if shape.get("function") == "{content}" and not field.get("transform_each"):
            return {"open": start, "body": "object", "close": [end]}
        if shape.get("function") == NAMED_CALL and "name" in regex.compile(start).groupindex:
            return {"open": start, "body": "json", "close": [end]}
    decoder = {key: field[key] for key in DECODER_KEYS if key in field} | {"close": end}
    return {"open": start, "body": "whole", "decoder": decoder, "close": []}


def _anchor(field: dict[str, Any], key: str) -> str:
    """Return the pattern for an anchor, which is a text, a list of texts or a pattern."""
    given = field.get(key, [])
    texts = sorted([given] if isinstance(given, str) else given, key=len, reverse=True)
    pattern: str = field.get(f"{key}_pattern") or "|".join(map(re.escape, texts))
    return regex.compile(pattern).pattern
