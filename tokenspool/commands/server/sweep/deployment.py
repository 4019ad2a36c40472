"""A throwaway deployment: its own Redis, data folder and port, whatever the environment says."""

import contextlib
import json
import logging
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

import psutil

from tokenspool.commands.server import up
from tokenspool.commands.server.up.config import ModelList
from tokenspool.commands.server.up.devices import ModelPlan
from tokenspool.commands.server.up.fork_server import fork_servers
from tokenspool.commands.server.up.supervisor import Supervisor
from tokenspool.tasks.config.settings import ApiSettings


class TrialError(Exception):
    """This arrangement cannot be measured. The others still can."""


class Deployment:
    def __init__(self, supervisor: Supervisor):
        self.url = supervisor.url
        self._supervisor = supervisor

    def memory(self) -> int:
        """Return the bytes that the workers hold of their device. Shared libraries count once."""
        with build_opener(ProxyHandler({})).open(f"{self.url}/v1/workers", timeout=60) as answer:
            return sum(map(_memory_of, json.load(answer)["data"]))

    def check(self) -> None:
        """Raise if a worker has died, and restart any other process that has."""
        for worker in self._supervisor.models.workers:
            if worker.has_ended:
                cause = "the likely cause is too little memory"
                raise TrialError(f"{worker.name} {worker.ending} under load; {cause}")
        self._supervisor.keep_running()


@contextlib.contextmanager
def deploy(plan: ModelPlan) -> Iterator[Deployment]:
    """Run a model's workers with an API and a Redis. Raise StartError if they cannot start."""
    with contextlib.ExitStack() as stack:
        # The supervisor's warnings would break up the progress bar. The report says what failed.
        log = logging.getLogger(up.__name__)
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.ERROR)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tokenspool-sweep-")))
        models = ModelList([plan], plan, folder)
        servers = stack.enter_context(fork_servers([plan.settings], subprocess.DEVNULL))
        supervisor = Supervisor(ApiSettings(port=0), models, servers, output=subprocess.DEVNULL)
        stack.enter_context(supervisor).wait_until_ready()
        yield Deployment(supervisor)


def _memory_of(worker: dict[str, Any]) -> int:
    if "gpu_bytes" in worker:
        return int(worker["gpu_bytes"])
    try:
        return int(psutil.Process(worker["pid"]).memory_full_info().pss)
    except (psutil.Error, AttributeError):  # Only Linux divides shared pages among their users.
        return int(worker["memory_bytes"])
