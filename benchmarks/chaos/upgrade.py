"""A run that starts on the first release's processes, and upgrades them one at a time."""

import random
import subprocess
from collections.abc import Sequence
from pathlib import Path

from benchmarks.releases import RELEASES, extract
from benchmarks.rig import Launch, Process, RedisServer, wait_for
from tests import fork_server

OLD_LEASE = 5.0
OLD_IMPORTS = {
    "api": ("tokenspool.cli", "tokenspool.api", "web.server", "web.app", "web.batches.feeder"),
    "scripted": ("tests.scripted_worker",),
}
# What that release promised to survive. The other kinds wait until its last process is gone.
OLD_FAULTS = {
    *(f"{part}-{fate}" for part in ("worker", "api") for fate in ("killed", "terminated")),
    *(f"redis-{fate}" for fate in ("killed", "full")),
    *("worker-frozen", "messages-lost", "pubsub-dropped", "all-killed"),
}
# The share of the faults that have struck when the last process is upgraded.
LAST_UPGRADE = 0.5


class Upgrade:
    def __init__(self, scratch: Path, launch_new: Launch):
        self._folder, self._launch_new = extract(RELEASES["v1"], scratch), launch_new
        self._upgraded: set[Path] = set()  # A process is known by its log.
        self._plan: list[tuple[int, Process]] = []

    def launch(
        self, command: list[str], log: Path, env: dict[str, str], cwd: Path
    ) -> subprocess.Popen[bytes]:
        """Start a process on the release, also after a fault, until its turn has come."""
        if log in self._upgraded:
            return self._launch_new(command, log, env, cwd)
        env = env | {"PYTHONPATH": str(self._folder)}
        return fork_server.launch(command, log, env, self._folder, OLD_IMPORTS)

    def is_old(self, process: Process) -> bool:
        return any(process is each for _, each in self._plan)

    def begin(
        self, redis: RedisServer, processes: Sequence[Process], faults: int, draw: random.Random
    ) -> None:
        """Spread the upgrades of the running processes over the faults, in a random order."""
        if (found := _format(redis)) != "1":
            raise RuntimeError(f"the store has format {found}, so the release is not running")
        step, order = LAST_UPGRADE * faults / len(processes), draw.sample(processes, len(processes))
        self._plan = [(int(step * number), each) for number, each in enumerate(order, 1)]

    def advance(self, turn: int) -> None:
        """Upgrade the processes that are due before this fault."""
        while self._plan and self._plan[0][0] <= turn:
            _, process = self._plan.pop(0)
            print(f"     upgrading {type(process).__name__} {process.log.stem}", flush=True)
            process.terminate()
            self._upgraded.add(process.log)
            process.start()

    def allows(self, kind: str) -> bool:
        return kind in OLD_FAULTS or not self._plan

    def finish(self, redis: RedisServer) -> None:
        wait_for(lambda: _format(redis) == "2", what="the store to be marked as upgraded")
        print("The store went from format 1 to 2")


def _format(redis: RedisServer) -> object:
    return redis.client.hget("tokenspool:store", "format")
