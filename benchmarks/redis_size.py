"""What a kept job takes of Redis's memory: python -m benchmarks.redis_size"""

import random
from typing import Any

from benchmarks.rig import RedisServer, Rig
from tests import fork_server
from tests.tiny_models import WORDS
from tokenspool import Client
from tokenspool.client.calls import Call

JOBS = 48


def measure(redis: RedisServer, api: Client, jobs: int, body: dict[str, Any]) -> tuple[float, int]:
    """Return the bytes of one job, and its prompt's tokens. Its keys are those with its id."""
    # `submit` would add an idempotency key.
    ids = [api.send(Call("POST", "/v1/jobs", {"json": body}))["id"] for _ in range(jobs)]
    ended = list(map(api.wait, ids))
    names = [name for each in ids for name in redis.client.scan_iter(f"*{each}", 10_000)]
    sizes: list[Any] = [redis.client.memory_usage(name, samples=0) for name in names]
    return sum(sizes) / jobs, ended[0].usage.prompt_tokens


def main() -> None:
    with Rig(fork_server.launch) as rig:
        redis, api = rig.redis(), Client(rig.api().url)
        rig.worker("--concurrency", str(JOBS), program=fork_server.KINDS["scripted"]).says("serves")
        print("Redis", redis.client.info()["redis_version"])
        empty, _ = measure(redis, api, JOBS, {"prompt": "a", "max_tokens": 1})
        print(f"{empty:8.0f} bytes a job")
        prompt = " ".join(random.Random(1).choices(WORDS.split(), k=2000))
        size, tokens = measure(redis, api, JOBS, {"prompt": prompt, "max_tokens": 1})
        print(f"{(size - empty) / tokens:8.1f} a prompt's token")
        outputs: dict[str, tuple[int, dict[str, Any]]] = {
            "on a busy server": (JOBS, {"prompt": "a"}),
            "on an idle one": (1, {"prompt": "[pace:0.01]"}),
            "with five logprobs, on a busy one": (JOBS, {"prompt": "a", "logprobs": 5}),
        }
        for name, (jobs, body) in outputs.items():
            size, _ = measure(redis, api, jobs, body | {"max_tokens": 500})
            print(f"{(size - empty) / 500:8.1f} an output's token, {name}")


if __name__ == "__main__":
    main()
