"""The GPUs that an outside engine can have, found without torch."""

import fcntl
import functools
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from urllib.parse import quote

from tokenspool.errors import StartError
from tokenspool.workers.engine.memory.budget import MIB
from tokenspool.workers.engine.memory.host import memory_limit
from tokenspool.workers.hardware import GPU_DRIVER_FILES, parse_device
from tokenspool.workers.programs import programs_folder

VISIBLE = "CUDA_VISIBLE_DEVICES"


def gpu_sizes() -> list[int]:
    """Return the memory of each NVIDIA GPU under CUDA_VISIBLE_DEVICES, in that order."""
    cards, sizes = _nvidia_cards(shutil.which("nvidia-smi")), []
    for name in _visible() if VISIBLE in os.environ else [index for index, _, _ in cards]:
        found = [size for index, uuid, size in cards if name == index or uuid.startswith(name)]
        if not found:
            break  # CUDA, too, stops at the first entry that it does not know.
        sizes.append(found[0])
    return sizes


def has_gpu() -> bool:
    """Tell whether there is a visible GPU of any maker."""
    if VISIBLE in os.environ and _visible() in ([], ["-1"]):
        return False
    return bool(gpu_sizes()) or any(map(os.path.exists, GPU_DRIVER_FILES))


def may_have_gpu() -> bool:
    return has_gpu() or sys.platform == "darwin"


def is_nvidia(device: str) -> bool:
    return device.lower() != "cpu" and bool(gpu_sizes())


def nvidia_driver() -> int | None:
    """Return the driver's major version, if nvidia-smi tells it."""
    question = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    major = subprocess.run(question, capture_output=True, text=True).stdout.partition(".")[0]
    return int(major) if major.isdigit() else None


def take_turn_to_load(device: str) -> ExitStack | None:
    """Lock a device's GPUs until the result is closed, or return None if another engine has one.

    An engine sizes itself by the memory that it sees come and go, so no two may load at once.
    """
    with ExitStack() as locks:
        # Where no lock can be kept, it loads without one.
        with suppress(OSError):
            for name in filter(None, showing_only(device).get(VISIBLE, "").split(",")):
                programs_folder().mkdir(parents=True, exist_ok=True)
                file = programs_folder() / f"gpu-{quote(name, safe='')}.lock"
                try:
                    fcntl.flock(locks.enter_context(file.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return None
        return locks.pop_all()


def numbers_of(device: str) -> list[int]:
    """Return a device's GPUs; none where it is the CPU, or left to the engine as `auto`."""
    return [] if device == "auto" else parse_device(device)


def check_device(device: str) -> None:
    present = len(gpu_sizes())
    if not present and has_gpu():
        return  # Only the engine can count another maker's GPUs, or the slices of one.
    if missing := [number for number in numbers_of(device) if number >= present]:
        limit = f" with {VISIBLE}={os.environ[VISIBLE]}" if VISIBLE in os.environ else ""
        raise StartError(f"there is no GPU {missing[0]}: nvidia-smi shows {present}{limit}")


def memory_of(device: str) -> list[int]:
    """Return the size of each of a device's GPUs. The host's stands in where none is known."""
    sizes = gpu_sizes()
    found = [sizes[n] if n < len(sizes) else memory_limit() for n in numbers_of(device)]
    return found or [memory_limit()]


def showing_only(device: str) -> dict[str, str]:
    """Return the variable that hides every other GPU from an engine."""
    if device == "auto":
        return {}
    names = dict(enumerate(_visible()))
    return {VISIBLE: ",".join(names.get(number, str(number)) for number in numbers_of(device))}


def _visible() -> list[str]:
    return [name.strip() for name in os.environ.get(VISIBLE, "").split(",") if name.strip()]


@functools.cache
def _nvidia_cards(program: str | None) -> list[tuple[str, str, int]]:
    if not program:
        return []
    question = [program, "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]
    answer = subprocess.run(question, capture_output=True, text=True, check=False)
    rows = [line.split(", ") for line in answer.stdout.splitlines() if not answer.returncode]
    # A GPU that shares the host's memory gives its size as [N/A].
    return [
        (index, uuid, int(size) * MIB if size.isdigit() else memory_limit())
        for index, uuid, size in (row for row in rows if len(row) == 3)
    ]
