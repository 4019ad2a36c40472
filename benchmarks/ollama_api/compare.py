"""Sending the same requests to Ollama and to this server, and comparing them field by field."""

import json
import math
from collections.abc import Iterator
from typing import Any

import httpx

# Ollama's template for this model lacks its default system message, so each chat has its own.
SYSTEM, QUESTION = "Be brief.", "What is the capital of France?"
CHAT = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
PROMPT = {"system": SYSTEM, "prompt": QUESTION}
GREEDY = {"temperature": 0, "repeat_penalty": 1, "num_predict": 6, "num_thread": 1}
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
WHOLE = {"stream": False}
# Fields whose values depend on the moment or the server. Only their types are compared.
VARYING = {
    *("created_at", "modified_at", "expires_at", "digest", "size", "context_length"),
    *("total_duration", "load_duration", "prompt_eval_duration", "eval_duration"),
    *("error", "modelfile", "parameters", "template", "parent_model"),
}
# Fields that docs/use/ollama.md describes as different, or that only one side has.
DIFFERENT = {"prompt_eval_cached_count", "tokenspool", "tensors", "capabilities"}
# The two round their activations differently.
PROBABILITY_TOLERANCE = 0.05


def cases(model: str) -> Iterator[tuple[str, dict[str, Any] | None]]:
    def asking(fields: dict[str, Any], **options: Any) -> dict[str, Any]:
        return {"model": model, "options": GREEDY | options, **fields}

    yield "generate", asking({})
    yield "chat", asking({})
    for how in ({}, WHOLE):
        yield "chat", asking({"messages": CHAT, **how})
        yield "generate", asking(PROMPT | how)
        yield "generate", asking({"prompt": "1 2 3", "raw": True, "logprobs": True, **how})
    yield "chat", asking({"messages": CHAT, "logprobs": True, "top_logprobs": 2}, num_predict=2)
    yield "chat", asking({"messages": CHAT, **WHOLE}, num_predict=-1)
    yield "chat", asking({"messages": CHAT, **WHOLE}, stop=[" of"])
    yield "chat", asking({"messages": CHAT, "format": CITY, **WHOLE}, num_predict=30)
    yield "chat", asking({"messages": CHAT, "think": False, "tools": None, "format": "", **WHOLE})
    yield "generate", asking({**PROMPT, "context": [1, 4093, 198, 81, 2, 198], **WHOLE})
    yield "generate", asking({**PROMPT, "raw": True})
    yield "generate", asking({"prompt": "a", "suffix": "b"})
    yield "chat", asking({"messages": CHAT, "think": True})
    yield "chat", asking({"messages": CHAT, "top_logprobs": 21})
    yield "chat", {"model": "absent", "messages": CHAT}
    yield "embed", {"model": model, "input": []}
    yield "embeddings", {"model": model}
    yield "show", {"model": model}
    yield "show", {"model": "absent"}
    yield from (("tags", None), ("ps", None), ("version", None))
    yield "generate", {"model": model, "keep_alive": 0}


def ask(url: str, route: str, body: dict[str, Any] | None, model: str) -> dict[str, Any]:
    method = "GET" if body is None else "POST"
    answer = httpx.request(method, f"{url}/api/{route}", json=body, timeout=300, trust_env=False)
    lines = [json.loads(line) for line in answer.text.splitlines()]
    if "models" in lines[0]:
        lines = [each for each in lines[0]["models"] if each["name"].startswith(model)]
    if body and body.get("format") and answer.is_success:  # The grammars differ in white space.
        lines[0] |= {"message": json.loads(lines[0]["message"]["content"]), "eval_count": 0}
    kind = answer.headers["Content-Type"].partition(";")[0]
    return {"status": answer.status_code, "type": kind, "lines": lines}


def differences(ours: Any, theirs: Any, path: str = "") -> Iterator[str]:
    name = path.rpartition(".")[2]
    if isinstance(ours, dict) and isinstance(theirs, dict):
        # Ollama's model_info has all of a GGUF file's metadata, and ours the main sizes.
        keys = {*ours} & {*theirs} if name == "model_info" else {*ours, *theirs}
        for key in sorted(keys - DIFFERENT):
            yield from differences(ours.get(key), theirs.get(key), f"{path}.{key}")
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif not _are_alike(name, ours, theirs):
        yield f"{path}: {ours!r:.200} here, {theirs!r:.200} in Ollama"


def _are_alike(name: str, ours: Any, theirs: Any) -> bool:
    if type(ours) is not type(theirs):
        return False
    if name == "logprob":
        return abs(math.exp(ours) - math.exp(theirs)) < PROBABILITY_TOLERANCE
    return name in VARYING or bool(ours == theirs)


def compare(ours: str, theirs: str, model: str) -> bool:
    alike = []
    for route, body in cases(model):
        found = list(differences(ask(ours, route, body, model), ask(theirs, route, body, model)))
        alike.append(not found)
        if found:
            print(f"/api/{route} {json.dumps(body)}", *found, sep="\n  ")
    print(f"{sum(alike)} of {len(alike)} answers are like Ollama's.", flush=True)
    return all(alike)
