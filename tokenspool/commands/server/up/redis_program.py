"""Choosing the Redis program for a data folder. An older one cannot read what a newer wrote."""

import contextlib
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from tokenspool.errors import StartError
from tokenspool.workers.programs import install, search_path

RECORD = "written-by"
RELEASE = re.compile(rb"(redis|valkey)-server (\d+)\.(\d+)")
# What a snapshot says of its writer. Valkey also names the Redis that it stands in for, before it.
SNAPSHOT_WRITER = re.compile(rb"(redis|valkey)-ver.(\d+)\.(\d+)", re.DOTALL)
SNAPSHOT_HEAD_BYTES = 128


class Release(NamedTuple):
    """A line of releases, such as Redis 8.8. Those within one share their formats."""

    program: str
    version: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.program} {self.number}"

    @property
    def number(self) -> str:
        return ".".join(map(str, self.version))


OLDEST = (Release("redis-server", (7, 0)), Release("valkey-server", (7, 0)))


def server_for(folder: Path) -> str:
    """Return a server that can open this folder, and record there that it has."""
    writer = _writer_of(folder)
    try:
        path, release = find_or_install(writer)
    except StartError as error:
        needed = f"{writer} wrote {folder}, so it needs" if writer else "Jobs are kept in Redis:"
        least = writer or OLDEST[0]
        raise StartError(
            f"{needed} {least} or later. None is on PATH, and {error}. Install it, or name a"
            " running one with --redis-url"
        ) from error
    if release != writer:
        (folder / RECORD).write_text(f"{release}\n")
    return path


def find_or_install(oldest: Release | None = None) -> tuple[str, Release]:
    """Return the path and release of a server that is no older than `oldest`."""
    wanted = (oldest,) if oldest else OLDEST
    if not (found := _find(wanted)):
        install(wanted[0].program, f">={wanted[0].number}")
    if not (found := found or _find(wanted)):
        raise StartError(f"conda-forge's {wanted[0].program} does not run here")
    return found


def _find(wanted: tuple[Release, ...]) -> tuple[str, Release] | None:
    for oldest in wanted:
        for path in filter(None, (shutil.which(oldest.program, path=f) for f in search_path())):
            if (found := _release_of(path)) and found[0] == oldest.program and found >= oldest:
                return path, found
    return None


def _release_of(path: str) -> Release | None:
    """Ask the program, since some systems install Valkey under Redis's name."""
    with contextlib.suppress(OSError):
        said = subprocess.run([path, "--version"], capture_output=True).stdout.lower()
        if found := re.match(rb"(redis|valkey)?.*? v=(\d+)\.(\d+)", said):
            return _release(found[1] or b"valkey", found[2], found[3])
    return None


def _writer_of(folder: Path) -> Release | None:
    """Return the newest server that has written here. A restored snapshot may be the newer."""
    writers = []
    for snapshot in folder.glob("appendonlydir/*.base.rdb"):
        with snapshot.open("rb") as content:
            writers += SNAPSHOT_WRITER.findall(content.read(SNAPSHOT_HEAD_BYTES))[-1:]
    with contextlib.suppress(FileNotFoundError):
        writers += RELEASE.findall((folder / RECORD).read_bytes())
    return max((_release(*each) for each in writers), key=lambda each: each.version, default=None)


def _release(maker: bytes, major: bytes, minor: bytes) -> Release:
    return Release(f"{maker.decode()}-server", (int(major), int(minor)))
