"""Whether jobs find their prefixes on four workers, with tiny real engines and through the API."""

import json
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import httpx2

from benchmarks.rig import Rig, wait_for
from benchmarks.serving.stage import Stage, report
from tests import fork_server
from tests.tiny_models import WORDS, save_tiny_model

CONVERSATIONS, TURNS, LINES = 32, 10, 400
SYSTEM_WORDS, ANSWER_TOKENS = 1100, 48
# Room for every conversation, so that no figure depends on evictions.
KV_TOKENS = 200_000

Job = dict[str, Any]


def _words(dice: random.Random, count: int) -> str:
    return " ".join(dice.choices(WORDS.split(), k=count))


class Fleet:
    """The workers of one name."""

    def __init__(self, http: httpx2.Client, name: str, scale: float):
        self._http, self._name, self._scale = http, name, scale

    def submit(self, **fields: object) -> str:
        return str(self._http.post("/v1/jobs", json=self._body(**fields)).json()["id"])

    def run(self, **fields: object) -> Job:
        job: Job = self._http.get(f"/v1/jobs/{self.submit(**fields)}?wait=55").json()
        if job["status"] != "completed":
            raise RuntimeError(f"a job is {job['status']}: {job['error']}")
        return job

    def _body(self, **fields: object) -> dict[str, object]:
        return {"model": self._name, "temperature": 0, "max_tokens": ANSWER_TOKENS} | fields

    def conversations(self, seed: int, system_words: int = 0, pause: float = 0) -> list[Job]:
        """Hold them all at once, after one job that leaves the system prompt on one worker."""
        system = [{"role": "system", "content": _words(random.Random(seed), system_words)}]
        self.run(messages=[*system, {"role": "user", "content": "hello"}])

        def converse(number: int) -> list[Job]:
            dice, messages, jobs = random.Random(f"{seed} {number}"), list(system), []
            for _ in range(max(2, int(TURNS * self._scale))):
                messages.append({"role": "user", "content": _words(dice, dice.randint(20, 100))})
                jobs.append(self.run(messages=messages))
                messages.append({"role": "assistant", "content": jobs[-1]["text"]})
                time.sleep(dice.uniform(0, pause))
            return jobs

        with ThreadPoolExecutor(CONVERSATIONS) as pool:
            return [job for jobs in pool.map(converse, range(CONVERSATIONS)) for job in jobs]

    def batch(self) -> list[Job]:
        """Run one line ahead, as a user's sample does, and then a batch behind its instruction."""
        dice = random.Random("batch")
        instruction = _words(dice, SYSTEM_WORDS)
        self.run(prompt=instruction)
        lines = (
            {"custom_id": str(n), "body": self._body(prompt=f"{instruction} {_words(dice, 20)}")}
            | {"method": "POST", "url": "/v1/jobs"}
            for n in range(int(LINES * self._scale))
        )
        upload = {"file": ("lines.jsonl", "\n".join(map(json.dumps, lines)))}
        file = self._http.post("/v1/files", data={"purpose": "batch"}, files=upload).json()
        asked = {"input_file_id": file["id"], "endpoint": "/v1/jobs"}
        path = f"/v1/batches/{self._http.post('/v1/batches', json=asked).json()['id']}"
        wait_for(lambda: self._http.get(path).json()["status"] == "completed", 300)
        output = self._http.get(
            f"/v1/files/{self._http.get(path).json()['output_file_id']}/content"
        )
        return [json.loads(line)["response"]["body"] for line in output.text.splitlines()]

    def wait_for_a_full_home(self, seed: int) -> float:
        """Return a job's wait beside an idle worker, as a part of its prompt's time there."""
        prompt = _words(random.Random(seed), 3 * SYSTEM_WORDS)
        self.run(prompt=prompt, max_tokens=1)
        blocker = self.submit(prompt=prompt, max_tokens=4000, ignore_eos=True)
        wait_for(lambda: self._http.get(f"/v1/jobs/{blocker}").json()["last_event_id"])
        job = self.run(prompt=prompt, max_tokens=1)
        self._http.post(f"/v1/jobs/{blocker}/cancel")
        if job["usage"]["cached_tokens"] > 100:
            raise RuntimeError("the job's home was not full for long enough")
        time.sleep(0.5)  # Its worker hears of the cancel at the next heartbeat.
        return float(job["timings"]["queue_seconds"] / job["timings"]["prompt_seconds"])


LOADS: dict[str, Callable[[Fleet], list[Job]]] = {
    "conversations": partial(Fleet.conversations, seed=1),
    "conversations with pauses": partial(Fleet.conversations, seed=2, pause=0.5),
    "conversations behind one system prompt": partial(
        Fleet.conversations, seed=3, system_words=SYSTEM_WORDS
    ),
    "a batch behind one instruction": Fleet.batch,
}


def _cached(jobs: list[Job]) -> int:
    return sum(job["usage"]["cached_tokens"] for job in jobs)


def affinity(rig: Rig, scale: float) -> None:
    stage, model = Stage(rig), save_tiny_model(rig.folder / "tiny", context=8192)
    rig.launch = fork_server.launch

    @contextmanager
    def fleet(size: int, slots: int) -> Iterator[Fleet]:
        name = f"{size}x{slots}"
        options = ("--model", str(model), "--name", name, "--device", "cpu", "--threads", "1")
        sizes = ("--concurrency", str(slots), "--kv-tokens", str(KV_TOKENS))
        workers = [stage.worker(*options, *sizes, program=None) for _ in range(size)]
        with httpx2.Client(base_url=stage.api.url, timeout=60, trust_env=False) as http:
            yield Fleet(http, name, scale)
        for worker in workers:
            worker.terminate()

    with fleet(1, CONVERSATIONS) as one:
        possible = {what: _cached(load(one)) for what, load in LOADS.items()}
    for slots in (CONVERSATIONS, 8, 4):
        with fleet(4, slots) as four:
            for what, load in LOADS.items():
                jobs = load(four)
                counts = Counter(job["worker"] for job in jobs).most_common()
                shares = ", ".join(f"{count / len(jobs):.0%}" for _, count in counts)
                report(
                    f"Of one worker's cached tokens, on four with {slots} slots: {what}",
                    f"{_cached(jobs) / possible[what]:.1%}; the workers ran {shares}",
                    "90%",
                )
    with fleet(2, 1) as two:
        waits = [two.wait_for_a_full_home(seed) for seed in range(max(2, int(10 * scale)))]
    report(
        "A job's wait beside an idle worker, as a part of its prompt's time",
        f"median {statistics.median(waits):.2f}, at most {max(waits):.2f}",
        "1",
    )
