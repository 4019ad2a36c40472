"""A process group that cannot outlive its owner."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil

# A process that is stuck in a GPU's driver may never end.
MAX_DYING_SECONDS = 10

# The owner holds the other end of the guard's input, which closes however the owner ends. A death
# signal would reach only the engine's first process, and vLLM's others would keep the GPU.
# SIGTERM comes first so that Python's resource tracker, which ignores it, frees shared memory.
GUARD = """
trap '' TERM HUP INT
read -r never
kill -s TERM 0
sleep 2
rm -rf -- "$1"
kill -s KILL 0
"""


class ProcessGroup:
    def __init__(self, scratch: Path | None = None):
        """Make an empty group. If this process dies, the group is killed and `scratch` deleted."""
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", GUARD, "guard", scratch or ""],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": f"{os.defpath}:{os.environ.get('PATH', '')}"},
            process_group=0,
        )
        self.id = self._guard.pid

    def signal(self, number: int) -> None:
        # Once the guard is reaped, its id may be another group's.
        if self._guard.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.id, number)

    def kill(self) -> None:
        """Kill the group, and wait until it has gone, so that its memory is free."""
        self.signal(signal.SIGKILL)
        deadline = time.monotonic() + MAX_DYING_SECONDS
        while any(map(self._has_live_member, psutil.pids())) and time.monotonic() < deadline:
            time.sleep(0.02)
        self._guard.communicate()

    def _has_live_member(self, pid: int) -> bool:
        with contextlib.suppress(OSError, psutil.Error):
            return (
                os.getpgid(pid) == self.id and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
            )
        return False
