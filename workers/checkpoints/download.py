"""Downloading a model into the hub's cache, with a check of the disk, progress and resumption.

The hub's client drops a file that it has not finished. So the large files are fetched here, into
its cache's `blobs`, where it then finds them.
"""

import contextlib
import fcntl
import hashlib
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    get_session,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars
from tqdm import tqdm

from tokenspool.errors import StartError
from tokenspool.tasks.models.status import Download
from tokenspool.workers.engine.memory.budget import in_units

# What a download leaves free, since Redis may write to the same disk.
RESERVE_BYTES = 10**9
FILES_AT_ONCE = 4
MAX_BREAKS_IN_A_ROW = 5
TELL_EVERY = 0.25

_listener: ContextVar[Callable[[Download], None] | None] = ContextVar("listener", default=None)


class Blob(NamedTuple):
    """A large file, under its SHA-256."""

    url: str
    path: Path
    size: int

    @property
    def part(self) -> Path:
        # The hub's client deletes unfinished files that have its own suffix, so this one differs.
        return self.path.with_suffix(".part")

    def bytes_here(self) -> int:
        with contextlib.suppress(FileNotFoundError):
            return self.part.stat().st_size
        return self.size if self.path.exists() else 0


@contextlib.contextmanager
def progress_to(listener: Callable[[Download], None]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def download_snapshot(repo: str, **which: Any) -> str:
    """Do as the hub's `snapshot_download`, with its `revision` and patterns."""
    with disable_progress_bars():
        try:
            files: Any = snapshot_download(repo, dry_run=True, **which)
        except Exception:
            # If the hub is unreachable, the cache may be enough. Otherwise the hub's client raises
            # the reason later.
            files = []
        if missing := [each for each in files if each.will_download]:
            blobs = [blob for each in missing if (blob := _blob_of(repo, each))]
            here = sum(each.bytes_here() for each in blobs)
            _check_disk(sum(each.file_size or 0 for each in missing) - here)
            _fetch_all(repo, blobs, sum(each.file_size or 0 for each in files))
        return str(snapshot_download(repo, **which))


def _blob_of(repo: str, file: Any) -> Blob | None:
    """Describe a file that we fetch ourselves. The very largest only the hub's client can."""
    if not 2**20 <= (file.file_size or 0) <= constants.MAX_HTTP_DOWNLOAD_SIZE:
        return None
    url = hf_hub_url(repo, file.filename, revision=file.commit_hash)
    if not re.fullmatch("[0-9a-f]{64}", digest := get_hf_file_metadata(url).etag or ""):
        return None
    cache = Path(file.local_path).parents[len(Path(file.filename).parts) + 1]
    return Blob(url, cache / "blobs" / digest, file.file_size)


def _check_disk(needed: int) -> None:
    cache = Path(constants.HF_HUB_CACHE).absolute()
    free = shutil.disk_usage(next(each for each in (cache, *cache.parents) if each.exists())).free
    if needed >= 2**20 and needed + RESERVE_BYTES > free:
        raise StartError(
            f"it needs {in_units(needed)} more, and the disk of {cache} has {in_units(free)} free,"
            f" of which {in_units(RESERVE_BYTES)} is kept; make room, or set HF_HOME"
        )


def _fetch_all(repo: str, blobs: list[Blob], total: int) -> None:
    if not blobs:
        return
    is_over, tell = threading.Event(), _listener.get()

    def left() -> int:
        return sum(each.size - each.bytes_here() for each in blobs)

    done = total - left()
    bar = tqdm(desc=repo, total=total, initial=done, unit="B", unit_scale=True, disable=bool(tell))
    tell = tell or (lambda _: None)
    with bar, ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        pending = {pool.submit(_fetch, each, is_over) for each in blobs}
        try:
            while pending:
                tell(Download(done := min(total - left(), total - 1), total))
                bar.update(done - bar.n)
                _check_disk(left())  # Another program may be filling the disk.
                finished, pending = wait(pending, TELL_EVERY, FIRST_EXCEPTION)
                for each in finished:
                    each.result()
        finally:
            is_over.set()
    tell(Download(total, total))


def _fetch(blob: Blob, is_over: threading.Event) -> None:
    blob.path.parent.mkdir(parents=True, exist_ok=True)
    with blob.part.open("a+b", buffering=0) as part:
        fcntl.flock(part, fcntl.LOCK_EX)  # Another worker may be fetching it.
        breaks = 0
        while not blob.path.exists() and (before := part.seek(0, 2)) < blob.size:
            try:
                _fetch_rest(blob, part, is_over)
                problem: Exception = OSError("the hub's answer ends early")
            except httpx2.TransportError as error:
                problem = error
            if is_over.is_set():
                return
            breaks = 0 if part.tell() > before else breaks + 1
            if breaks >= MAX_BREAKS_IN_A_ROW:
                raise problem
            time.sleep(breaks)
        if not blob.path.exists():
            part.seek(0)
            if hashlib.file_digest(part, "sha256").hexdigest() != blob.path.name:
                blob.part.unlink()
                raise OSError(f"{blob.url} came damaged; try again")
            blob.part.rename(blob.path)
        blob.part.unlink(missing_ok=True)


def _fetch_rest(blob: Blob, part: Any, is_over: threading.Event) -> None:
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if start := part.tell():
        headers["Range"] = f"bytes={start}-"
    with get_session().stream(
        "GET", blob.url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
    ) as answer:
        hf_raise_for_status(answer)
        if answer.status_code != httpx2.codes.PARTIAL_CONTENT:
            part.truncate(0)
        for chunk in answer.iter_bytes():
            part.write(chunk)
            if is_over.is_set() or part.tell() > blob.size:
                return
