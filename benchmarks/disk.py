"""A disk under Redis that can lose power, and whose syncs can be slow."""

import os
import subprocess
from pathlib import Path


class Disk:
    def __init__(self, scratch: Path):
        library, self._notes = scratch / "disk.so", scratch / "synced"
        self._delay = scratch / "delay"
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        self._notes.write_text("")
        # For the process that writes to it.
        self.environment = {
            "LD_PRELOAD": str(library),
            "DISK_NOTES": str(self._notes),
            "DISK_DELAY": str(self._delay),
        }

    def slow_down(self, seconds: float) -> None:
        """Make each sync from now on take this much longer."""
        self._delay.write_bytes(bytes(round(seconds * 10**6)))

    def cut_power(self, folder: Path) -> int:
        """Drop all that a dead Redis wrote to its journals and did not sync. Return the bytes."""
        synced = dict(line.rsplit(" ", 1) for line in self._notes.read_text().splitlines())
        dropped = 0
        for journal in folder.glob("appendonlydir/*.incr.aof"):
            size = journal.stat().st_size
            os.truncate(journal, kept := min(size, int(synced.get(str(journal), 0))))
            dropped += size - kept
        return dropped
