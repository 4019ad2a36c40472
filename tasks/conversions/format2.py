"""From format 2, which indexes waiting jobs in a tree and does not store a job's kind."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tokenspool.tasks.conversions.steps import (
    JOBS_PER_SLICE,
    Slice,
    Step,
    job_ids,
    read_hashes,
    read_large,
    scores,
)
from tokenspool.tasks.jobs.job import OPEN, STATUSES
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.models.model import Model
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.redis.client import Command, RedisClient, key
from tokenspool.tasks.redis.records import dump_large, load_large

# These keys only index the open jobs and list the processes, so a conversion can drop them.
DERIVED = {
    *("waiting", "also_waiting", "lane", "needs", "stale_leaves", "seats", "turns", "holders"),
    *("served", "leads", "carried", "starving", "shares", "queue", "running", "leaseholders"),
    *("worker", "workers", "present", "apis", "loading", "troubles"),
}
DROPPED_FIELDS = ("card", "strikes", "leaf", "lane", "resumed", "prompt_logprobs")
# A view could name these in place of their patterns.
THINK = {"open": "<think>", "close": "</think>", "repeats": False}
CALL = {"body": "object", "close": ["</tool_call>"]}
NAMED = {
    "open": THINK | {"is_open": True},
    "may": THINK | {"is_open": False},
    "tagged": CALL | {"open": "<tool_call>"},
    "bare": CALL | {"open": ""},
}
# A response could lack these.
SHOWN = {
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), 0.0),
    **dict.fromkeys(("max_tool_calls", "safety_identifier", "prompt_cache_key")),
    "service_tier": "default",
}
# The queues whose identity an earlier release worked out.
INHERITED = key("inherited_queues")


def heartbeats(redis: RedisClient) -> dict[str, float]:
    """Return a time for each of its processes, which moves on while that lives."""
    marks = {"an API process": max(scores(redis, key("apis")).values(), default=0)}
    for queue in scores(redis, key("models")):
        marks |= {f"the worker {k}": at for k, at in scores(redis, key("workers", queue)).items()}
    loading = scores(redis, key("loading"))
    return marks | {f"the worker {entry.split()[0]}": at for entry, at in loading.items()}


def _drop_derived(redis: RedisClient, after: str) -> Iterator[Slice]:
    # Redis's own cursor would not hold after a restart, so this step begins again.
    cursor = None
    while cursor != "0":
        cursor, names = redis.call("SCAN", cursor or 0, "MATCH", key("*"), "COUNT", 5000)
        yield [("UNLINK", name) for name in names if name.split(":")[1] in DERIVED], ""


def _convert_models(redis: RedisClient, after: str) -> Iterator[Slice]:
    for queue in scores(redis, key("models")):
        if model := Registry(redis).model(queue):
            identity = model.identity
            model = (
                Model(model.name, replace(identity, task="embed")) if identity.dimensions else model
            )
            fields = model.stored_fields()
            yield [("HSET", key("model", queue), *fields), ("SADD", INHERITED, queue)], ""


def _convert_jobs(status: str, redis: RedisClient, after: str) -> Iterator[Slice]:
    fields = ("card", "view", "prompt_logprobs", "spec" if status in OPEN else "")
    for ids in job_ids(redis, status, after):
        changes: list[Command] = []
        for job_id, (queue, *rest) in read_large(redis, ids, *fields):
            if queue:
                changes += _convert_job(job_id, queue, *rest)
        yield changes, ids[-1]


def _convert_job(
    job_id: str, queue: str, stored: str, scored: str | None, spec: str | None
) -> Iterator[Command]:
    view = load_large(stored)
    kind = "embed" if view.get("kind") == "embedding" else "generate"
    fields: list[Any] = ["queue", queue, "kind", kind, "crashes", 0]
    if (current := _current_view(view)) != view:
        fields += ["view", dump_large(current)]
    if spec and (lengths := load_large(spec).get("embed")):
        embedding = replace(JobSpec.loads(spec), kind="embed", input_lengths=lengths)
        fields += ["spec", embedding.dumps(), "needs", ""]
    elif spec:
        fields += ["needs", ",".join(JobSpec.loads(spec).needs)]
    yield "HSET", key("job", job_id), *fields
    yield "HDEL", key("job", job_id), *DROPPED_FIELDS
    if scored:
        yield "SET", key("scores", job_id), scored
    # Format 1 did not note this, and it says that an answer is to be read token by token.
    if not spec and (view.get("logprobs") or view.get("kind") == "response"):
        yield "HSETNX", key("job", job_id), "needs", "logprobs"


def _current_view(view: dict[str, Any]) -> dict[str, Any]:
    if reading := view.get("reading"):
        named = {k: NAMED[v] for k in ("thinking", "calls") if isinstance(v := reading.get(k), str)}
        view = view | {"reading": reading | named}
    return view | {"shown": SHOWN | view["shown"]} if "shown" in view else view


def _enqueue(status: str, redis: RedisClient, after: str) -> Iterator[Slice]:
    for ids in job_ids(redis, status, after):
        yield [], after  # Only the lock's holder gets beyond this.
        redis.run("conversions/enqueue", "", *ids)
        after = ids[-1]


def _convert_batches(redis: RedisClient, after: str) -> Iterator[Slice]:
    for batch_id in scores(redis, key("catalogue", "batch", "*")):
        [(owner, metadata)] = read_hashes(redis, "batch", [batch_id], "owner", "metadata")
        table = json.loads(metadata or "{}").get("table")
        file_id = str(table.get("file_id")) if isinstance(table, dict) else ""
        if read_hashes(redis, "file", [file_id], "owner", "purpose") == [[owner, "table"]]:
            yield [("HSET", key("batch", batch_id), "table", file_id)], ""


def _count_unread(redis: RedisClient, after: str) -> Iterator[Slice]:
    fields = ("model", "total", "output_lines", "error_lines")
    for batch_id in redis.call("ZUNION", 2, key("feeding"), key("feeding", "embeddings")):
        [(model, total, *settled)] = read_hashes(redis, "batch", [batch_id], *fields)
        taken = redis.call("HLEN", key("flight", batch_id)) + sum(int(n or 0) for n in settled)
        if total:
            yield [("HSET", key("unread", batch_id), model or "", int(total) - taken)], ""


def _convert_rest(redis: RedisClient, after: str) -> Iterator[Slice]:
    changes: list[Command] = []
    for record in map(json.loads, redis.call("HVALS", key("keys"))):
        if (quota := record.get("max_storage")) is not None:
            changes.append(("HSET", key("usage", record["id"]), "max_storage", quota))
    for link in redis.call("SMEMBERS", key("unchecked_links")):
        if not redis.call("EXISTS", key("job", link)):
            changes += [("HDEL", key("link", link), "has_job"), ("SADD", key("loose_links"), link)]
    feeding, store = (key("feeding"), key("feeding", "embeddings")), key("store")
    changes += [
        ("ZUNIONSTORE", feeding[0], 2, *feeding),
        ("UNLINK", feeding[1], key("unchecked_links"), key("key_names")),
        ("HSETNX", store, "sequence", redis.call("HGET", store, "order") or 0),
        # Text that was deleted before may still be in the append-only file.
        ("HINCRBY", store, "erasures", 1),
        # An older process that was frozen or loading meanwhile fails on these, and writes no job.
        ("HSET", store, "order", "converted"),
        ("SET", key("cards"), "converted"),
    ]
    yield changes, ""


STEPS: list[Step] = [
    _drop_derived,
    _convert_models,
    *(partial(_convert_jobs, each) for each in STATUSES),
    *(partial(_enqueue, each) for each in OPEN),
    _convert_batches,
    _count_unread,
    _convert_rest,
]


def adopt_jobs(redis: RedisClient, model: Model, source: str) -> int:
    """Move to a model's queue the jobs that wait for it under an earlier release's identity.

    Those releases found other EOS ids for some models, and the first also digested the
    `consolidated*` files in a folder. Return how many jobs were moved.
    """
    has_copies, ours, moved = any(Path(source).glob("consolidated*")), model.identity, 0
    for queue in redis.call("SMEMBERS", INHERITED):
        former = Registry(redis).model(queue)
        if former and former.name.id != model.name.id:
            continue
        if former and queue != model.queue:
            weights = ours.weights if has_copies else former.identity.weights
            if replace(former.identity, eos_ids=ours.eos_ids, weights=weights).key != ours.key:
                continue
            while ids := redis.call("ZRANGE", key("waiting", queue), 0, JOBS_PER_SLICE - 1):
                redis.run("conversions/enqueue", model.queue, *ids)
                redis.call("ZREM", key("waiting", queue), *ids)
                moved += len(ids)
        redis.call("SREM", INHERITED, queue)
    return moved
