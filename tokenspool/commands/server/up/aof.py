"""Opening an append-only file that a power cut, or worse, has damaged."""

import logging
import os
import re
import shlex
import subprocess
import time
from pathlib import Path

log = logging.getLogger(__name__)

MANIFEST = Path("appendonlydir", "appendonly.aof.manifest")
BYTES_PER_READ = 2**20


def clean_up(folder: Path) -> None:
    """Remove what a crash leaves: half a rewrite, and zeros at the end of the AOF.

    Zeros stand where a file's length reached the disk and its data did not, so they are of writes
    that were never answered. A sound file ends with a line break. Redis itself drops the half
    command that may be left.
    """
    for half in (*folder.glob("temp-*.aof"), *folder.glob("appendonlydir/temp-*")):
        half.unlink()
    file = _last_file(folder)
    if file and (size := file.stat().st_size) > (sound := _length_without_zeros(file)):
        os.truncate(file, sound)
        log.info(
            "%s ended in %d zeros, as after a power cut, which are cut off", file, size - sound
        )


def snapshot_name(folder: Path) -> str:
    """Name the file with which the AOF begins. Each rewrite makes one with a new name."""
    return "".join(_names(folder, "b"))


def explain_damage(program: str, folder: Path) -> str | None:
    """Say where the AOF is damaged and how to go on, if it is.

    Redis's own advice names redis-check-aof, which is the server under another name and often
    not installed.
    """
    if not (file := _last_file(folder)):
        return None
    command = ["redis-check-aof", str(folder / MANIFEST)]
    said = subprocess.run(command, executable=program, capture_output=True).stdout
    pattern = rf"filename={re.escape(file.name)}, size=(\d+), ok_up_to=(\d+)"
    if not (found := re.search(pattern, said.decode(errors="replace"))) or found[1] == found[2]:
        return None
    name = shlex.quote(str(file))
    copy = shlex.quote(str(folder / f"{file.name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}"))
    return (
        f"Redis's data is damaged at byte {found[2]} of {found[1]}. Restore a backup, or drop"
        f" what was written from there on: cp {name} {copy} && truncate -s {found[2]} {name}"
    )


def _last_file(folder: Path) -> Path | None:
    names = _names(folder, "i")
    return (folder / MANIFEST).with_name(names[-1]) if names else None


def _names(folder: Path, kind: str) -> list[str]:
    try:
        return re.findall(rf"^file (\S+) .*type {kind}", (folder / MANIFEST).read_text(), re.M)
    except (OSError, ValueError):
        return []


def _length_without_zeros(file: Path) -> int:
    with file.open("rb") as content:
        end = content.seek(0, os.SEEK_END)
        while end:
            start = content.seek(max(0, end - BYTES_PER_READ))
            if rest := content.read(end - start).rstrip(b"\0"):
                return start + len(rest)
            end = start
    return 0
