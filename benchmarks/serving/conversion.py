"""How long a store of the last release takes to convert."""

import time
from typing import Any

from benchmarks.releases import LAST_RELEASE, extract
from benchmarks.rig import Rig
from benchmarks.serving.node import Node
from benchmarks.serving.stage import report
from tokenspool.client.calls import Call
from tokenspool.tasks.jobs.filters import JobFilter
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.start import connect

JOBS, QUEUED_SHARE, COPIES_PER_CALL = 1_000_000, 0.1, 5000
# Making a million jobs through the last release would take half an hour, so two are copied.
COPY = """
local id, status = ARGV[1], ARGV[2]
for number = ARGV[3], ARGV[4] do
  local copy = string.format('%s%09d', id:sub(1, -10), number)
  for _, kind in ipairs({'job', 'log', 'text'}) do
    redis.call('COPY', 'tokenspool:' .. kind .. ':' .. id, 'tokenspool:' .. kind .. ':' .. copy)
  end
  redis.call('ZADD', 'tokenspool:index:*:' .. status, 0, copy)
end
"""


def conversion(rig: Rig, scale: float) -> None:
    code = extract(LAST_RELEASE, rig.folder)
    node = Node(rig, code, 1)
    client: Any = node.redis.client

    def submit() -> Any:
        body = {"prompt": "word " * 100, "max_tokens": 20}
        return node.client.send(Call("POST", "/v1/jobs", {"json": body}))["id"]

    finished = node.client.wait(submit()).id
    *_, api, worker = rig.processes
    worker.terminate()
    queued = submit()
    api.terminate()
    jobs, waiting = int(JOBS * scale), int(JOBS * scale * QUEUED_SHARE)
    for job_id, status, count in (
        (finished, "completed", jobs - waiting),
        (queued, "queued", waiting),
    ):
        for start in range(1, count, COPIES_PER_CALL):
            client.eval(COPY, 0, job_id, status, start, min(start + COPIES_PER_CALL, count) - 1)
    client.config_set("appendfsync", "always")
    began = time.perf_counter()
    store = Store(connect(rig.redis_url))
    took = time.perf_counter() - began
    if len(list(store.newest(JobFilter(statuses=["queued"])))) != waiting or not store.get(
        finished
    ):
        raise RuntimeError("jobs were lost")
    report(f"Converting {jobs:,} jobs, {waiting:,} of them queued", f"{took:.0f} s", "")
