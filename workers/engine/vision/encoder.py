"""Encoding images on a thread of their own, one at a time, and keeping the latest ones' rows."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenspool.tasks.images.check import measure
from tokenspool.tasks.images.pixels import upright_rgb
from tokenspool.workers.engine.vision.footprint import CACHE_BYTES
from tokenspool.workers.engine.vision.tower import Tower

MAX_KNOWN_SIZES = 16_384

Name = tuple[str, str]  # a job's scope, and the digest of a file


@dataclass(frozen=True, eq=False)
class PlacedImage:
    """One image in one prompt."""

    name: Name
    read: Callable[[], bytes]
    places: NDArray[np.int64]  # the positions of its placeholders
    start: int
    stop: int


@dataclass
class _Entry:
    rows: Future[Tensor]
    asker: PlacedImage | None  # the one whose job reads the file, for as long as it waits
    users: set[PlacedImage]

    @property
    def has_failed(self) -> bool:
        return self.rows.done() and self.rows.exception() is not None


class ImageEncoder:
    """Only the engine's thread may ask and release. Images are encoded in the order asked."""

    def __init__(self, tower: Tower, cache_bytes: int = CACHE_BYTES):
        self.tower, self._cache_bytes = tower, cache_bytes
        self._entries: dict[Name, _Entry] = {}
        self._unused: dict[Name, int] = {}  # their bytes, the least recently used first
        self._thread = ThreadPoolExecutor(1, "images", tower.enter_thread)
        self._sizes: dict[Name, tuple[int, int]] = {}
        self._measuring = threading.Lock()  # That may decode an image, so one at a time.
        self.encoded = 0

    def size_of(self, name: Name, read: Callable[[], bytes]) -> tuple[int, int]:
        """Return an upright image's size. A conversation's later turns read no file for it."""
        if not (size := self._sizes.get(name)):
            data = read()
            with self._measuring:
                if len(self._sizes) >= MAX_KNOWN_SIZES:
                    self._sizes.clear()
                if isinstance(measured := measure(data), str):
                    raise ValueError(f"an image cannot be read: {measured}")
                size = self._sizes[name] = measured
        return size

    def ask(self, image: PlacedImage) -> Future[Tensor]:
        """Return an image's rows, which are kept until `release`."""
        entry = self._entries.get(image.name)
        # One job's failure to read a file is not another's.
        if not entry or (entry.has_failed and entry.asker is not image):
            users = (entry.users if entry else set()) | {image}
            rows = self._thread.submit(self._encode, image, users)
            entry = self._entries[image.name] = _Entry(rows, image, users)
        entry.users.add(image)
        self._unused.pop(image.name, None)
        return entry.rows

    def release(self, image: PlacedImage) -> None:
        entry = self._entries.pop(image.name)
        entry.users.remove(image)
        if entry.asker is image:
            entry.asker = None
        # An encoding that nobody waits for stops, at the next layer.
        if entry.users or (entry.rows.done() and not entry.has_failed):
            self._entries[image.name] = entry
            if not entry.users:
                self._keep(image.name, entry.rows.result().nbytes)

    def _keep(self, name: Name, size: int) -> None:
        self._unused[name] = size
        while sum(self._unused.values()) > self._cache_bytes:
            oldest = next(iter(self._unused))
            del self._unused[oldest], self._entries[oldest]

    def _encode(self, image: PlacedImage, users: set[PlacedImage]) -> Tensor:
        def check() -> None:
            if not users:
                raise InterruptedError("no job waits for it")

        check()
        rows = self.tower.encode(upright_rgb(image.read()), check)
        if len(rows) != len(image.places):
            raise ValueError(f"it gives {len(rows)} rows for {len(image.places)} placeholders")
        self.encoded += 1
        return rows
