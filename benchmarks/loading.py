"""How long a model takes to load on demand, beside Ollama.

python -m benchmarks.loading --gguf FILE.gguf --ollama PROGRAM

A load is timed from the request for an unloaded model to its first token, with the files in the
page cache. In the turns, two busy models that do not fit together share the CPU.
"""

import argparse
import json
import os
import shutil
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import httpx

from benchmarks.rig import ROOT, TOKENSPOOL, Process, Rig, free_port, redis_program, wait_for
from tokenspool.commands.server.up.storage import running_redis
from tokenspool.tasks.config.settings import DEFAULT_MODEL
from tokenspool.tasks.models.on_demand import OnDemand
from tokenspool.tasks.start import connect

CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
PARTS = ("default", "gguf", "turns")
TURNS_SECONDS = 25


def start_up(rig: Rig, data: str, *options: str, cwd: Path = ROOT) -> tuple[Process, str, float]:
    """Return it with its URL, and the seconds until it was ready."""
    # A release's children must import that release, and it finds a Redis only on PATH.
    env = {"PYTHONPATH": str(cwd), "PATH": f"{Path(redis_program()).parent}:{os.environ['PATH']}"}
    began, where = time.monotonic(), ("--data-dir", str(rig.folder / data), "--port", "0")
    up = rig.run(*TOKENSPOOL, "up", *where, *options, env=env, cwd=cwd)
    return up, up.says(r"is ready at (\S+)\. ")[1], time.monotonic() - began


def first_token(url: str, model: str) -> float:
    """Time a chat on OpenAI's route, which both servers have."""
    body = {"model": model, "messages": CHAT, "stream": True, "max_tokens": 2, "temperature": 0}
    with httpx.Client(timeout=120, trust_env=False) as client:
        began = time.monotonic()
        with client.stream("POST", f"{url}/v1/chat/completions", json=body) as answer:
            for line in answer.raise_for_status().iter_lines():
                choices = json.loads(line[6:])["choices"] if line.startswith("data: {") else []
                if choices and choices[0]["delta"].get("content"):
                    return time.monotonic() - began
    raise RuntimeError(f"{url} sent no token")


def our_loads(rig: Rig, model: str, show_log: bool) -> Callable[[], float]:
    up, url, _ = start_up(rig, data := f"data-{len(rig.processes)}", "--model", model)
    models = OnDemand(connect(running_redis(rig.folder / data / "redis") or ""))

    def unload() -> None:
        wait_for(lambda: not httpx.get(f"{url}/v1/status").json()["running"])
        models.unload(model)
        wait_for(lambda: models.status(model).state == "unloaded")

    def load() -> float:
        seconds, said = first_token(url, model), len(up.output)
        unload()
        if show_log:
            print(up.output[:said][-1500:])
        return seconds

    unload()
    return load


def ollama_loads(rig: Rig, program: str, file: Path) -> Callable[[], float]:
    host = f"127.0.0.1:{free_port()}"
    env = {"OLLAMA_HOST": host, "HOME": str(rig.folder), "OLLAMA_NO_CLOUD": "1"}
    env["OLLAMA_MODELS"] = str(rig.folder / "ollama")
    server = rig.run(program, "serve", env=env)
    server.says("Listening on")
    (rig.folder / "Modelfile").write_text(f"FROM {file.absolute()}\n")
    create = rig.run(program, "create", "m", "-f", str(rig.folder / "Modelfile"), env=env)
    if create.popen.wait():
        raise RuntimeError(create.output)

    def load() -> float:
        seconds = first_token(f"http://{host}", "m")
        httpx.post(f"http://{host}/api/generate", json={"model": "m", "keep_alive": 0}, timeout=60)
        wait_for(lambda: len(server.family()) == 1, what="Ollama's runner to end")
        return seconds

    return load


def take_turns(rig: Rig) -> None:
    """Keep two models busy. The time between one's last token and the other's first is swapping."""
    table = f'[[model]]\nmodel = "{DEFAULT_MODEL}"\nmemory_fraction = 0.6\n'
    (config := rig.folder / "models.toml").write_text(f'{table}name = "a"\n{table}name = "b"\n')
    _, url, _ = start_up(rig, "data", "--config", str(config))
    tokens: list[tuple[float, str]] = []
    texts, ends_at = set(), time.monotonic() + TURNS_SECONDS

    def keep_busy(model: str) -> None:
        body = {"model": model, "messages": CHAT, "seed": 1, "max_tokens": 300, "ignore_eos": True}
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
            while time.monotonic() < ends_at:
                text, job = "", client.post("/v1/jobs", json=body).raise_for_status().json()
                with client.stream("GET", f"/v1/jobs/{job['id']}/stream?format=ndjson") as answer:
                    for event in map(json.loads, answer.iter_lines()):
                        if "token_id" in event:
                            tokens.append((time.monotonic(), model))
                            text += event["text"]
                texts.add(text)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(keep_busy, "aabb"))
    gaps = [(t, later - t) for (t, m), (later, other) in pairwise(sorted(tokens)) if m != other]
    gaps = [(at, seconds) for at, seconds in gaps if at < ends_at]
    # Whole cycles of a swap and a turn.
    share = sum(seconds for _, seconds in gaps[:-1]) / (gaps[-1][0] - gaps[0][0])
    print(f"  {len(gaps)} swaps of {statistics.median(seconds for _, seconds in gaps):.2f} s")
    print(f"Swapping: {share:.2f} of the time (target: 0.2), with {len(texts)} text (target: 1)")


def race(rounds: int, **contenders: Callable[[], float]) -> list[float]:
    """Take turns, and return each one's median. The first round, which fills caches, is dropped."""
    times = [[each() for each in contenders.values()] for _ in range(rounds + 1)][1:]
    for name, own in zip(contenders, zip(*times, strict=True), strict=True):
        print(f"  {name}: {', '.join(f'{each:.2f}' for each in own)} s", flush=True)
    return [statistics.median(own) for own in zip(*times, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gguf", type=Path, help="such as SmolLM2-1.7B-Instruct in Q4_K_M")
    parser.add_argument("--ollama", default=shutil.which("ollama"), help="its program")
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--log", action="store_true", help="show `up`'s log after each load")
    given = parser.parse_args()
    if "gguf" in given.only and not (given.gguf and given.ollama):
        parser.error("the race with Ollama needs --gguf and --ollama")
    if "default" in given.only:
        with Rig() as rig:
            [ours] = race(given.rounds, tokenspool=our_loads(rig, DEFAULT_MODEL, given.log))
        print(f"The default model's first token: {ours:.2f} s (target: under 2 s)")
    if "gguf" in given.only:
        with Rig() as rig:
            loads = our_loads(rig, str(given.gguf), given.log)
            peer = ollama_loads(rig, given.ollama, given.gguf)
            ours, theirs = race(given.rounds, tokenspool=loads, ollama=peer)
        print(
            f"{given.gguf.name}'s first token: {ours / theirs:.2f} of Ollama's time (target: 0.5)"
        )
    if "turns" in given.only:
        with Rig() as rig:
            take_turns(rig)


if __name__ == "__main__":
    main()
