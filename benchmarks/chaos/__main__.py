"""Run jobs through random faults: python -m benchmarks.chaos --jobs 2000 --faults 100 --seed 1"""

import argparse
import os
import random
import sys
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.chaos.checker import Event, Record, Verdict, check, check_cancels, check_visits
from benchmarks.chaos.clients import Clients
from benchmarks.chaos.faults import Faults
from benchmarks.chaos.greedy_key import MAX_QUEUED, GreedyKey
from benchmarks.disk import Disk
from benchmarks.postgres import Postgres
from benchmarks.rig import Launch, RedisServer, Rig, free_port, wait_for
from tests import fork_server
from tests.tiny_gguf import save_as_gguf
from tests.tiny_models import WORDS, save_tiny_model
from tokenspool.commands.server.up.storage import DURABLE
from tokenspool.tasks.models.on_demand import OnDemand
from tokenspool.tasks.start import connect

Reference = tuple[dict[str, Any], list[Event]]

DISTINCT_REQUESTS = 100
CANCELLED_SHARE = 0.05
PACES = (0.01, 0.02, 0.02, 0.05)  # seconds a token
# So that a restart of Redis does not replay the whole run.
REWRITE_OFTEN = ("--auto-aof-rewrite-min-size", "16mb", "--auto-aof-rewrite-percentage", "30")
ENGINES = ("builtin", "vllm", "llama-server", "scripted")
# With --on-demand, two supervisors have room for two of these.
NAMES, OVER_HALF = ("first", "second", "third"), 0.6


def make_request(draw: random.Random, longest: int) -> dict[str, Any]:
    words = WORDS.split()
    request: dict[str, Any] = {
        "prompt": " ".join(draw.choices(words, k=draw.randint(1, 60))),
        "max_tokens": draw.randint(longest // 4, longest),
        "priority": draw.choice(["high", "normal", "normal", "low"]),
        "seed": draw.getrandbits(64),
        "temperature": draw.choice([0, 0.8, 1]),
        "top_p": draw.choice([0.9, 1]),
    }
    if draw.random() < 0.4:
        request |= {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.1}
    if draw.random() < 0.4:
        # Their first words come often, so text is often held back when a fault strikes.
        request["stop"] = [f" {draw.choice(words)} {draw.choice(words)}" for _ in range(8)]
    return request


def greedy(request: dict[str, Any]) -> dict[str, Any]:
    """Keep what an outside engine repeats exactly after a takeover: its draws start again."""
    return {k: v for k, v in request.items() if not k.endswith("_penalty")} | {"temperature": 0}


def paced(request: dict[str, Any], draw: random.Random) -> dict[str, Any]:
    """Have a scripted worker take its time, so that faults find the job running."""
    return request | {"prompt": f"[pace:{draw.choice(PACES)}] {request['prompt']}"}


def launcher(lease: float) -> Launch:
    """Start APIs and workers as forks, since their imports would be most of the run."""
    imports = {
        kind: modules if kind == "api" else (*modules, "benchmarks.chaos.hang")
        for kind, modules in fork_server.IMPORTS.items()
    }
    return lambda command, log, env, cwd: fork_server.launch(
        [*command, "--lease", str(lease)], log, env, cwd, imports
    )


def worker_options(arguments: argparse.Namespace, folder: Path) -> list[str]:
    engine, model = arguments.engine, arguments.model
    if engine == "scripted":
        return ["--concurrency", "24", "--step-timeout", "10"]
    options = [
        "--model",
        str(model or tiny_model(engine, folder / "model")),
        "--device",
        "cpu",
        "--dtype",
        "float32",
    ]
    options += ["--threads", "1", "--concurrency", "6", "--engine", engine]
    if arguments.on_demand:
        options += ["--on-demand", "--name", NAMES[0], "--model-dir", str(folder)]
        options += ["--memory-fraction", str(OVER_HALF)]
    return [*options, "--step-timeout", "10"]


def tiny_model(engine: str, folder: Path, seed: int = 0) -> Path:
    # vLLM has no attention for smaller heads.
    model = save_tiny_model(folder, seed=seed, head_dim=32 if engine == "vllm" else 16)
    return Path(save_as_gguf(model, folder / "tiny.gguf") if engine == "llama-server" else model)


def add_models(models: OnDemand, engine: str, folder: Path) -> None:
    """Add models of other weights, each of which takes a supervisor's whole memory."""
    options = {"engine": engine, "dtype": "float32", "concurrency": 6, "memory_fraction": OVER_HALF}
    for seed, name in enumerate(NAMES[1:], 1):
        models.add({"model": str(tiny_model(engine, folder / name, seed)), "name": name} | options)
    for name in NAMES[1:]:
        if (status := [*models.follow(name)][-1]).state == "failed":
            raise RuntimeError(status.reason)


def run_undisturbed(clients: Clients, requests: list[dict[str, Any]]) -> list[Reference]:
    jobs = [clients.call("POST", "/v1/jobs", each | {"logprobs": 2}) for each in requests]
    return list(zip(requests, [clients.read(f"/v1/jobs/{job['id']}") for job in jobs], strict=True))


def count_running(redis: RedisServer, unfinished: set[Future[None]]) -> Any:
    """Wait for a job to run, if any is left, so that a fault has something to strike."""
    while not (running := redis.client.zcard("tokenspool:index:*:running")):
        if not wait(unfinished, timeout=0.02).not_done:
            break
    return running


def run(arguments: argparse.Namespace, rig: Rig) -> Verdict:
    draw, ports = random.Random(arguments.seed), [free_port(), free_port()]
    options = worker_options(arguments, rig.folder)
    has_engines = arguments.engine in ("vllm", "llama-server")
    program = fork_server.KINDS["scripted"] if arguments.engine == "scripted" else None
    # A worker that is killed with all its children cannot delete its engine's socket.
    os.environ["TMPDIR"] = str(rig.folder)
    disk = Disk(rig.folder)
    redis = rig.redis(*DURABLE, *REWRITE_OFTEN, *arguments.redis.split(), env=disk.environment)
    postgres = Postgres(rig) if arguments.archive == "postgresql" else None
    url = {"sqlite": f"sqlite:///{rig.folder}/archive.db", "none": "none"}.get(arguments.archive)
    archive = ["--database-url", postgres.url if postgres else str(url)]
    archive += ["--archive-after", arguments.archive_after]
    apis = [rig.api("--max-queued", str(MAX_QUEUED), *archive, port=port) for port in ports]
    workers = [rig.worker(*options, program=program) for _ in range(2)]
    print("Workers:", *(worker.id for worker in workers), flush=True)
    greedy_key = GreedyKey(rig.redis_url, ports, arguments.patience)
    clients = Clients(ports, arguments.patience, greedy_key.secret)
    distinct = min(DISTINCT_REQUESTS, arguments.jobs // 2 + 1)
    requests = [make_request(draw, arguments.tokens) for _ in range(distinct)]
    requests = [paced(each, draw) for each in requests] if program else requests
    if arguments.on_demand:
        add_models(models := OnDemand(connect(rig.redis_url)), arguments.engine, rig.folder)
        requests = [each | {"model": draw.choice(NAMES)} for each in requests]
    references = run_undisturbed(clients, list(map(greedy, requests)) if has_engines else requests)
    records = [
        Record(number, *draw.choice(references), was_cancelled=draw.random() < CANCELLED_SHARE)
        for number in range(arguments.jobs)
    ]

    faults = Faults(
        redis,
        apis,
        workers,
        disk,
        clients.keep_writing,
        random.Random(draw.random()),
        arguments.lease,
    )
    if postgres:
        faults.add_database_faults(postgres)
    if has_engines:
        faults.add_engine_faults()
    if arguments.on_demand:
        faults.add_swap_faults(models, NAMES)
    longest = references[0][0] | {"max_tokens": arguments.tokens}
    faults.by_name["key-misbehaves"] = partial(greedy_key.misbehave, longest)
    kinds = arguments.only.split(",") if arguments.only else list(faults.by_name)
    # Whole shuffled rounds, so that a short run has as many kinds as it can.
    plan = (kind for _ in range(arguments.faults) for kind in draw.sample(kinds, len(kinds)))
    started: list[Future[None]] = []
    unfinished: set[Future[None]] = set()
    backlog, struck = arguments.backlog or len(records) // arguments.faults // 2, []
    with ThreadPoolExecutor(256) as pool:
        for turn in range(arguments.faults):
            while len(unfinished) > backlog:
                unfinished = wait(unfinished, return_when=FIRST_COMPLETED).not_done
            share = records[len(started) : len(records) * (turn + 1) // arguments.faults]
            started.extend(
                [pool.submit(clients.carry_out, r, random.Random(draw.random())) for r in share]
            )
            unfinished.update(started[len(started) - len(share) :])
            time.sleep(draw.uniform(0.02, 0.12) * arguments.lease)
            kind = next(plan)
            running = count_running(redis, unfinished)
            print(f"{turn + 1:>4} {kind}, with {running} jobs running", flush=True)
            struck.append(running)
            faults.by_name[kind]()
    for each in started:
        each.result()
    for writer in clients.writers:
        writer.join()
    print(f"{len(struck)} faults, with {median(struck):g} jobs running at the median")

    if arguments.archive != "none":
        wait_for(lambda: not redis.client.exists("tokenspool:expiry"), what="the last moves")
        clients.listen()
        for job in clients.listed():
            if job["metadata"]:
                records[job["metadata"]["number"]].readers.append(
                    clients.read(f"/v1/jobs/{job['id']}")
                )
        print("Every ended job has moved to the archive, and was read from there")
    listed = list(clients.listed())
    jobs = [job for job in listed if job["metadata"]]
    for job in jobs:
        records[job["metadata"]["number"]].job = job
    endings = Counter(each["outcome"] for job in jobs for each in job["attempt_history"])
    tokens = sum(job["usage"]["completion_tokens"] for job in jobs)
    print(f"{len(jobs)} jobs, {tokens} tokens, {clients.reconnects} reconnects, {dict(endings)}")
    verdict = check(records, [job["metadata"]["number"] for job in jobs])
    verdict.problems += check_cancels(clients.answered, listed)
    print(f"{len(clients.answered)} cancels were answered")
    if visits := greedy_key.visits:
        verdict.problems += check_visits(visits)
        waits = [each.job["timings"]["first_token_seconds"] or 0 for each in visits if each.job]
        print(f"Beside a greedy key, the longest first token took {max(waits, default=0):.2f} s")
    return verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=400, help="the longest output")
    parser.add_argument("--model", help="default: a tiny one with random weights")
    parser.add_argument("--engine", default="builtin", choices=ENGINES)
    parser.add_argument("--on-demand", action="store_true", help="swap three models as well")
    parser.add_argument("--lease", type=float, default=5, help="faults last in proportion to it")
    parser.add_argument("--backlog", type=int, help="open jobs at which the next fault may strike")
    parser.add_argument("--redis", default="", help="Redis's options, beyond those of `up`")
    parser.add_argument("--archive", default="sqlite", choices=("sqlite", "postgresql", "none"))
    parser.add_argument("--archive-after", default="1", help="short, so that faults strike moves")
    parser.add_argument("--only", help="the kinds of fault, with commas")
    parser.add_argument("--patience", type=float, default=120, help="silent seconds until stuck")
    arguments = parser.parse_args()
    if arguments.on_demand and arguments.engine == "scripted":
        parser.error("--on-demand needs a real engine")
    with Rig(launcher(arguments.lease)) as rig:
        verdict = run(arguments, rig)
    for kind, number, detail in verdict.problems[:20]:
        print(f"request {number} {kind}: {detail}")
    for tie in verdict.near_ties:
        print(f"near-tie: {tie}")
    counts = Counter(kind for kind, _, _ in verdict.problems)
    print(
        ", ".join(f"{counts[kind]} {kind}" for kind in ("lost", "stuck", "duplicated", "altered"))
    )
    return 1 if verdict.problems else 0


if __name__ == "__main__":
    sys.exit(main())
