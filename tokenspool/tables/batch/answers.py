"""A result line, of whichever route, as the little that is kept of it."""

import json
import re
from typing import Any

# The server's line numbers are those of the uploaded file, which the user never sees.
LINE_NUMBER = re.compile(r"^Line \d+: ")
# Only some answers have these.
EXTRAS = re.compile(r"choice_\d+|tool_calls|response")

Calls = list[dict[str, Any]]


def answer_of(result: dict[str, Any]) -> dict[str, Any]:
    """Return a result by column, with the whole `response` where they may not hold all of it."""
    if error := result["error"]:
        return {"error": LINE_NUMBER.sub("", error["message"])}
    body = result["response"]["body"]
    usage, choices = body["usage"], _choices(body)
    texts = [
        text or (json.dumps(calls, ensure_ascii=False) if calls else "")
        for text, calls, _ in choices
    ]
    reasons = [reason for _, _, reason in choices]
    answer = {
        "output": texts[0],
        "finish_reason": "length" if "length" in reasons else reasons[0],
        "prompt_tokens": usage.get("prompt_tokens", usage.get("input_tokens")),
        "completion_tokens": usage.get("completion_tokens", usage.get("output_tokens")),
        **{f"choice_{number}": text for number, text in enumerate(texts[1:], 2)},
    }
    if calls := [call for _, own, _ in choices for call in own]:
        answer["tool_calls"] = calls
    if "object" in body or "tokens" in body:
        answer["response"] = body
    if body.get("started_at") and body.get("finished_at"):
        answer["span"] = [body["started_at"], body["finished_at"]]
    return answer


def _choices(body: dict[str, Any]) -> list[tuple[str, Calls, str]]:
    """Return each choice's text, its tool calls and why it ended. Vectors and ranks become JSON."""
    if "choices" in body:
        return [_choice(each.get("message", each), each) for each in body["choices"]]
    if "output" in body:
        messages = [item for item in body["output"] if item["type"] == "message"]
        text = "".join(part.get("text", "") for item in messages for part in item["content"])
        calls = [_call(item) for item in body["output"] if item["type"] == "function_call"]
        return [(text, calls, "length" if body["status"] == "incomplete" else "stop")]
    if "results" in body:
        return [(json.dumps(body["results"], ensure_ascii=False), [], "stop")]
    if "data" in body:
        vectors = [each["embedding"] for each in body["data"]]
        return [(json.dumps(vectors[0] if len(vectors) == 1 else vectors), [], "stop")]
    return [_choice(body, body)]


def _choice(said: dict[str, Any], choice: dict[str, Any]) -> tuple[str, Calls, str]:
    calls = [_call(each.get("function", each)) for each in said.get("tool_calls") or ()]
    return said.get("content") or said.get("text") or "", calls, choice["finish_reason"]


def _call(function: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"name": function["name"], "arguments": json.loads(function["arguments"])}
    except (ValueError, TypeError, RecursionError):
        return {"name": function["name"], "arguments": function["arguments"]}
