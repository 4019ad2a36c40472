"""What keeps a GPU or Triton from working, as one line with the cause and the cure."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from tokenspool.errors import StartError, first_line
from tokenspool.workers.engine.memory.devices import is_out_of_memory

# The oldest Linux driver for each major version of CUDA.
MIN_DRIVERS = {12: 525, 13: 580}
OLD_DRIVER = re.compile(r"driver.* (too old|insufficient)|Error (35|804)\b|forward compatibility")
OTHER_TORCH = "install a torch built for CUDA 12.6 (see docs/internals/gpu.md)"


def check_devices(devices: Sequence[torch.device]) -> None:
    """Refuse devices that do not exist, do not work, or cannot hold one model together."""
    named = "+".join(map(str, devices))
    if len({device.type for device in devices}) > 1 or len(set(devices)) < len(devices):
        raise StartError(f"A model cannot be spread over {named}; name different GPUs, as in 0+1")
    for device in devices:
        if device.type != "cuda":
            continue
        if (device.index or 0) >= (count := torch.cuda.device_count()):
            raise StartError(f"There is no {device}: torch {torch.__version__} sees {count} GPUs")
        # torch counts GPUs without CUDA, so one that it sees may still not start.
        try:
            with warnings.catch_warnings(action="ignore"):  # pages about the same fault
                _check_card(device)
                _run_one_kernel(device)
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            raise StartError(f"{device} does not start: {_start_fault(error)}") from error


def missing_for_triton() -> str | None:
    """Say what Triton lacks to build its launchers, which it does in C at first use."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"there is no {' or '.join(compilers)}; install gcc, or name a C compiler in CC"
    # Triton looks in the same place, passing over Debian's own scheme.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    folders = [sysconfig.get_paths(scheme)["include"]]
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        folders += filter(None, os.environ.get(variable, "").split(os.pathsep))
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        package = f"python3.{sys.version_info.minor}-dev"
        return f"there is no Python.h in {folders[0]}; install Python's headers ({package})"
    return None


def is_triton_error(error: BaseException) -> bool:
    return any(kind.__name__ == "TritonError" for kind in type(error).__mro__)


def explain(error: BaseException) -> str:
    """Describe any failure of a kernel in one line."""
    if isinstance(error, subprocess.CalledProcessError):
        program = error.cmd if isinstance(error.cmd, str) else error.cmd[0]
        return (
            f"{program} exited with {error.returncode} while it built Triton's launcher; it needs"
            " the C library's headers, Python.h and the driver's libcuda.so.1"
        )
    if not is_triton_error(error):
        return f"{type(error).__name__}: {first_line(error)}"
    # A compile error starts with a place and the source. Its innermost cause ends with the reason.
    while error.__cause__:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip(" ^")] or [""]
    reason = getattr(error, "error_message", None) or ""
    reason = " ".join((reason or " ".join(lines[-2:])).split())[:300] or type(error).__name__
    return f"Triton cannot build a kernel: {reason}"


def _check_card(device: torch.device) -> None:
    major, minor = torch.cuda.get_device_capability(device)
    built = [
        int(found[1])
        for found in map(re.compile(r"sm_(\d+)").match, torch.cuda.get_arch_list())
        if found
    ]
    if built and 10 * major + minor < min(built):
        raise StartError(
            f"{device}, a {torch.cuda.get_device_name(device)}, has compute capability"
            f" {major}.{minor}, and torch {torch.__version__} needs {min(built) / 10:.1f};"
            f" {OTHER_TORCH}, or serve a GGUF file with --engine llama-server"
        )


def _run_one_kernel(device: torch.device) -> None:
    torch.ones(1, device=device).item()


def _start_fault(error: Exception) -> str:
    text, cuda = str(error), str(torch.version.cuda)
    if OLD_DRIVER.search(text):
        driver = MIN_DRIVERS.get(int(major) if (major := cuda.partition(".")[0]).isdigit() else 0)
        update = f"update it to {driver} or later" if driver else "update it"
        other = "" if cuda.startswith("12.") else f", or {OTHER_TORCH}"
        return f"the NVIDIA driver is too old for torch's CUDA {cuda}; {update}{other}"
    if is_out_of_memory(error):
        return "other programs have filled its memory; nvidia-smi lists them"
    if "no kernel image" in text:
        return f"torch {torch.__version__} has no code for this card; install one built for it"
    return f"{first_line(error).rstrip('.')}; check that nvidia-smi works here"
