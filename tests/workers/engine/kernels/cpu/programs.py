"""Compiling the small C programs beside these tests."""

import subprocess
from pathlib import Path

from tokenspool.workers.engine.kernels.cpu.build import FLAGS, SOURCES


def compiled(name, folder):
    source, program = Path(__file__).with_name(name), folder / "run"
    flags = FLAGS.replace("-shared", "").split()
    subprocess.run(["cc", *flags, "-I", SOURCES, source, "-o", program, "-lm"], check=True)
    return program
