"""A disk under Redis that can lose power, and whose syncs can be slow."""

import os
import subprocess
from pathlib import Path


class Disk:
    def __init__(self, scratch: Path, sync_seconds: float = 0):
        library, self._notes = scratch / "disk.so", scratch / "synced"
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        self._notes.write_text("")
        # For the process that writes to it.
        self.environment = {
            "LD_PRELOAD": str(library),
            "DISK_NOTES": str(self._notes),
            "DISK_SYNC_MICROSECONDS": str(round(sync_seconds * 10**6)),
        }

    @property
    def syncs(self) -> int:
        return self._notes.read_text().count("\n")

    def cut_power(self, folder: Path) -> int:
        """Drop all that a dead Redis wrote to its journals and did not sync. Return the bytes."""
        synced = dict(line.rsplit(" ", 1) for line in self._notes.read_text().splitlines())
        dropped = 0
        for journal in folder.glob("appendonlydir/*.incr.aof"):
            size = journal.stat().st_size
            os.truncate(journal, kept := min(size, int(synced.get(str(journal), 0))))
            dropped += size - kept
        return dropped
