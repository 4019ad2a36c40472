"""A loaded and checked model as one file, from which a CPU worker starts again in a moment.

Unpacking the weights, packing them for the kernels and checking them take far longer than mapping
the result. The file is a pickle, followed by its tensors' bytes. It lies beside the compiled
kernels, and is trusted as they are.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import inspect
import io
import logging
import mmap
import os
import pickle
import re
import shutil
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import tokenizers
import torch
import transformers
from torch import Tensor

from tokenspool.errors import first_line
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.models.model import Model as Description
from tokenspool.workers.checkpoints.digests import stamp_of
from tokenspool.workers.checkpoints.files import base_of
from tokenspool.workers.checkpoints.gguf.header import parts_of
from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.kernels.cpu.build import runnable_sets
from tokenspool.workers.engine.kernels.cpu.kernels import NativeKernels
from tokenspool.workers.engine.kernels.cpu.memory import own_memory
from tokenspool.workers.engine.loading.loader import LoadedModel
from tokenspool.workers.engine.loading.snapshot_files import snapshot_path
from tokenspool.workers.engine.memory.host import HostMeter, trim_heap
from tokenspool.workers.engine.memory.sizing import StepPeaks

log = logging.getLogger(__name__)

# What a snapshot holds is made and defined here.
SOURCES = [Path(__file__).parents[2], Path(inspect.getfile(Description)).parent]
MODEL_FILES = ("*", "additional_chat_templates/*")
# A smaller model loads quickly anyway.
MIN_WEIGHTS_BYTES = 50_000_000
# Redis may be on the same disk, and must neither run out of it nor wait long for its own sync.
MIN_FREE_DISK_BYTES, PIECE_BYTES = 10_000_000_000, 2**24
# Tensors start at a huge page, and are written in whole ones, so that Linux can map them as such.
HUGE_PAGE_BYTES, ALIGNMENT = 2**21, 64


class Prepared(NamedTuple):
    loaded: LoadedModel
    description: Description
    step_peaks: StepPeaks


class _Header(NamedTuple):
    stamp: str
    kernels: str
    dtype: torch.dtype
    tensor_bytes: int
    probe: bytes


class Snapshot:
    def __init__(self, files: Path, settings: WorkerSettings):
        """Note the model's files as they are now. It holds while they and our code stay so."""
        self._cache, self._limit = Path(settings.kernel_dir).expanduser(), settings.snapshot_space
        options = (settings.dtype, settings.kernels, settings.quantize, settings.context)
        self._path = snapshot_path(settings, _digest(files.resolve(), options))
        folders = [files, base.folder] if files.is_dir() and (base := base_of(files)) else [files]
        within = (file for d in folders for pattern in MODEL_FILES for file in d.glob(pattern))
        own = parts_of(files) if files.is_file() else within
        code = [file for kind in ("py", "c", "h") for d in SOURCES for file in d.rglob(f"*.{kind}")]
        versions = torch.__version__, transformers.__version__, tokenizers.__version__
        stamps = [stamp_of(file) for file in sorted(own) if file.is_file()]
        source = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(code)))).digest()
        self._stamp = _digest(stamps, source, versions, [each.name for each in runnable_sets()])
        self._probe = b""

    def exists(self) -> bool:
        with contextlib.suppress(Exception), self._path.open("rb") as file:
            return self._header(file) is not None
        return False

    def load(self, threads: int) -> Prepared | None:
        """Return the model, or None if it must be loaded from its own files."""
        try:
            with self._path.open("rb") as file:
                header = self._header(file)
                if not header or header.tensor_bytes > HostMeter().free():
                    return None
                (instructions,) = (s for s in runnable_sets() if s.name == header.kernels)
                kernels = NativeKernels(instructions, header.dtype, threads, self._cache)
                prepared = _read(file, header.tensor_bytes, kernels)
            if _probe(prepared.loaded) != header.probe:
                raise ValueError("it gives other logits than when it was saved")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except Exception as error:
            log.warning("The snapshot %s is not used: %s", self._path, first_line(error))
            with contextlib.suppress(OSError):
                self._path.unlink()
            return None
        with contextlib.suppress(OSError):
            self._path.touch()
        return prepared

    def accept(self, loaded: LoadedModel) -> None:
        """Note what a freshly loaded model computes, if it is one to save. It replaces the pool."""
        if loaded.is_native and MIN_WEIGHTS_BYTES <= loaded.weights_bytes <= self._limit:
            self._probe = _probe(loaded)

    def save(self, prepared: Prepared) -> threading.Thread | None:
        """Begin to write the model that was accepted, if any."""
        if not self._probe:
            return None
        kernels, pickler = prepared.loaded.model.kernels, _Pickler(content := io.BytesIO())
        pickler.dump(prepared)
        instructions = kernels.name.removeprefix("native ")
        header = _Header(self._stamp, instructions, kernels.dtype, pickler.size, self._probe)
        head = pickle.dumps(tuple(header)) + content.getvalue()
        head += bytes(-len(head) % HUGE_PAGE_BYTES)
        writer = threading.Thread(None, self._write, "snapshot", (head, pickler), daemon=True)
        writer.start()
        return writer

    def _header(self, file: BinaryIO) -> _Header | None:
        header = _Header(*pickle.load(file))
        return header if self._limit and header.stamp == self._stamp else None

    def _write(self, head: bytes, pickler: "_Pickler") -> None:
        """Write the file so that it appears whole or not at all, one worker at a time."""
        folder, draft = self._path.parent, self._path.with_name("draft")
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            with (folder / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not self.exists() and self._make_room(len(head) + pickler.size):
                    _write_tensors(draft, head, pickler.places)
                    draft.replace(self._path)
        except OSError as error:
            log.info("No snapshot is kept in %s: %s", folder, error.strerror)
            with contextlib.suppress(OSError):
                draft.unlink()
        trim_heap()

    def _make_room(self, size: int) -> bool:
        """Delete the snapshots that were used longest ago, until this one is within the limit."""
        folder = self._path.parent
        for stale in (self._path, folder / "draft"):
            stale.unlink(missing_ok=True)
        kept, old = sorted(set(folder.iterdir()) - {folder / "lock"}, key=os.path.getmtime), []
        while kept and size + sum(map(os.path.getsize, kept)) > self._limit:
            old.append(kept.pop(0))
        free = shutil.disk_usage(folder).free + sum(map(os.path.getsize, old))
        if free - size < MIN_FREE_DISK_BYTES:
            return False
        for each in old:
            each.unlink()
        return True


class _Pickler(pickle.Pickler):
    """Leaves out the kernels and their library, and gives each tensor a place behind the pickle."""

    def __init__(self, file: BinaryIO):
        super().__init__(file)
        self.places: dict[Tensor, int] = {}
        self.size = 0

    def persistent_id(self, each: object) -> Any:
        if not isinstance(each, Tensor):
            return {NativeKernels: "kernels", ctypes.CDLL: "library"}.get(type(each))
        if each not in self.places:
            self.places[each] = self.size
            self.size += each.nbytes + -each.nbytes % ALIGNMENT
        return self.places[each], each.nbytes, each.dtype, tuple(each.shape)


def _write_tensors(path: Path, head: bytes, tensors: Iterable[Tensor]) -> None:
    with path.open("wb") as file:

        def write(content: bytearray) -> None:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

        waiting = bytearray(head)
        for tensor in tensors:
            for piece in tensor.detach().reshape(-1).view(torch.uint8).split(PIECE_BYTES):
                waiting += piece.numpy().data
                if len(waiting) >= PIECE_BYTES:
                    write(waiting[:PIECE_BYTES])
                    del waiting[:PIECE_BYTES]
            waiting += bytes(-tensor.nbytes % ALIGNMENT)
        write(waiting)


def _read(file: BinaryIO, size: int, kernels: NativeKernels) -> Prepared:
    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    if (start := len(mapped) - size) <= 0 or start % HUGE_PAGE_BYTES:
        raise ValueError("it ends too soon")
    with contextlib.suppress(AttributeError, OSError):
        mapped.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(mapped, dtype=torch.uint8, offset=start)
    memory[:: mmap.PAGESIZE].max()  # Now, so that no job waits for the disk.
    if 2 * _bytes_mapped_in_huge_pages() < size:  # Small pages would slow each step by 7%.
        stored, memory = memory, own_memory(size // 4).view(torch.uint8)
        for piece, copy in zip(stored.split(PIECE_BYTES), memory.split(PIECE_BYTES), strict=True):
            mapped.madvise(mmap.MADV_DONTNEED)  # Or the process would hold the weights twice.
            copy.copy_(piece)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> Any:
            if isinstance(name, str):
                return kernels if name == "kernels" else kernels.library
            place, length, dtype, shape = name
            return memory[place : place + length].view(dtype).view(shape)

    prepared: Prepared = Unpickler(file).load()
    return prepared


def _bytes_mapped_in_huge_pages() -> int:
    """Only recent versions of Linux give them to files."""
    totals = Path("/proc/self/smaps_rollup")
    found = totals.exists() and re.search(r"FilePmdMapped: *(\d+) kB", totals.read_text())
    return int(found[1]) * 1024 if found else 0


def _probe(loaded: LoadedModel) -> bytes:
    """Digest a step's logits. The native kernels give the same bits every time."""
    loaded.model.allocate(1)
    logits = loaded.model.forward(StepBatch([Chunk([1, 2], 0, [0], True)]))
    return hashlib.sha256(logits.numpy().data).digest()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
