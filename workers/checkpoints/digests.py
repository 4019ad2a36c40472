"""The digests of a model's files. That of a large file is computed once, and then remembered."""

import contextlib
import hashlib
import re
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tokenspool.workers.programs import cache_folder

MAX_LINKS = 8
MIN_REMEMBERED_BYTES = 50_000_000
# A file system's clock is coarse, so a file that has just changed may change again unseen.
SETTLED_SECONDS = 2
SHA_256 = re.compile("[0-9a-f]{64}")


def digest_parts(parts: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:24]


def digest_files(files: list[Path]) -> str:
    with ThreadPoolExecutor() as pool:
        return digest_parts(pool.map(sha256, files))


def stamp_of(file: Path) -> str:
    """Return what changes whenever the file does."""
    found = file.stat()
    return f"{file.name} {found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def sha256(file: Path) -> str:
    # The hub's cache names a large file by its SHA-256, which saves reading gigabytes. That file
    # may itself link to one that is named by Xet's hash, so each link is looked at in turn.
    target = file
    for _ in range(MAX_LINKS):
        if not target.is_symlink():
            break
        target = target.parent / target.readlink()
        if target.parent.name == "blobs" and SHA_256.fullmatch(target.name):
            return target.name
    found, stamp = file.stat(), stamp_of(file)
    is_settled = time.time() - found.st_ctime > SETTLED_SECONDS
    note = cache_folder() / "digests" / digest_parts([ascii(file.resolve()), ascii(stamp)])
    with contextlib.suppress(OSError, ValueError):
        if SHA_256.fullmatch(digest := note.read_text()):
            return digest
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
    if is_settled and found.st_size >= MIN_REMEMBERED_BYTES:
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest)
    return digest
