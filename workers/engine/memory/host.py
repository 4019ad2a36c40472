"""How much of the host's memory this process may use, and how much it does."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil


def memory_limit(root: Path = Path("/")) -> int:
    """Return the machine's memory, or its container's limit where that is less."""
    return min([psutil.virtual_memory().total, *_cgroup_limits(root)])


class HostMeter:
    def total(self) -> int:
        return memory_limit()

    def free(self) -> int:
        # The system counts mapped files as available, and ours may be the weights.
        mapped = getattr(psutil.Process().memory_info(), "shared", 0)
        return min(psutil.virtual_memory().available - mapped, self.total() - self.held())

    def held(self) -> int:
        return psutil.Process().memory_info().rss

    def peak(self, work: Callable[[], object]) -> int:
        """It is sampled, since the kernel's own high-water mark still holds the peak of loading."""
        done, peak = threading.Event(), 0

        def watch() -> None:
            nonlocal peak
            while not done.wait(0.001):
                peak = max(peak, self.held())

        watcher = threading.Thread(target=watch, name="memory watcher")
        watcher.start()
        try:
            work()
        finally:
            done.set()
            watcher.join()
        return max(peak, self.held())


def trim_heap() -> None:
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Yield every limit from this process's group up to the top, since any can kill it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        # In a container the group's own folder is often mounted as the top one.
        path = Path(group.lstrip("/"))
        for folder in (path, *path.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                yield int((mount / folder / name).read_text())
