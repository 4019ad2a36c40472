"""Compiling the native kernels for an instruction set, once, into a cache folder.

They are built where they run, from plain C with no Python or torch headers. So the package stays
pure Python, and one install serves machines with different processors.
"""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).with_name("csrc")
# No -ffast-math: the kernels rely on the order of their sums, and on NaN and infinity.
FLAGS = (
    "-O3 -std=gnu11 -D_GNU_SOURCE -ffp-contract=fast -fno-math-errno -fPIC -shared -pthread"
    " -Wno-psabi"
)


class BuildError(Exception):
    """The native kernels cannot be had here."""


@dataclass(frozen=True)
class InstructionSet:
    name: str
    flags: str
    needs: frozenset[str] = frozenset()


_AVX512 = "-DLANES=16 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma"
_AVX512_NEEDS = frozenset({"avx512f", "avx512bw", "avx512dq", "avx512vl", "fma"})
_VNNI, _VNNI_NEEDS = f"{_AVX512} -mavx512vnni -DVNNI", _AVX512_NEEDS | {"avx512_vnni"}
INSTRUCTION_SETS = (
    InstructionSet(
        "avx512-bf16", f"{_VNNI} -mavx512bf16 -DPAIR_DOT", _VNNI_NEEDS | {"avx512_bf16"}
    ),
    InstructionSet("avx512-vnni", _VNNI, _VNNI_NEEDS),
    InstructionSet("avx512", _AVX512, _AVX512_NEEDS),
    InstructionSet("avx2", "-DLANES=8 -mavx2 -mfma -mf16c", frozenset({"avx2", "fma", "f16c"})),
    InstructionSet("neon", "-DLANES=4 -march=armv8.2-a+dotprod", frozenset({"asimddp"})),
    InstructionSet("portable", "-DLANES=4"),
)


def runnable_sets() -> list[InstructionSet]:
    """List the instruction sets that this processor runs, fastest first."""
    cpuinfo = Path("/proc/cpuinfo")
    features = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        features = {"asimddp"}
    return [each for each in INSTRUCTION_SETS if each.needs <= features]


def build(instructions: InstructionSet, cache: Path) -> Path:
    """Compile the library unless the cache holds it already, and return its path."""
    flags = f"{FLAGS} {instructions.flags}"
    digest = hashlib.sha256(f"{flags} {platform.system()} {platform.machine()}".encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    library = cache / f"{instructions.name}-{digest.hexdigest()[:16]}.so"
    if os.access(library, os.R_OK):
        return library
    compiler = shlex.split(os.environ.get("CC") or "cc")
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # Several workers may build at once, so the library appears whole or not at all.
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            draft = Path(folder, library.name)
            files = [str(SOURCES / "kernels.c"), "-o", str(draft), "-lm"]
            _compile([*compiler, *flags.split(), *files])
            draft.replace(library)
    except OSError as error:
        raise BuildError(f"cannot write to {cache} ({error.strerror}); set --kernel-dir") from error
    return library


def _compile(command: list[str]) -> None:
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        raise BuildError(f"no C compiler ({command[0]}); install gcc or clang") from error
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise BuildError(f"{command[0]} failed: {errors[0] if errors else result.returncode}")
