"""The kernels compile for a T4, an A100, an RTX 4090, an H100 and an RTX 5090."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tokenspool.workers.engine.kernels.cuda


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "shared_kib"), [(75, 64), (80, 163), (89, 99), (90, 227), (120, 99)]
)
def test_every_kernel_compiles_and_fits(pytestconfig, capability, shared_kib):
    card = (str(capability), str(shared_kib * 1024))
    done = subprocess.run(
        [sys.executable, "-m", "tests.workers.engine.kernels.cuda.compile_for", *card],
        env=os.environ
        | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(pytestconfig.cache.mkdir("triton"))},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    compiled = json.loads(done.stdout)
    sources = Path(tokenspool.workers.engine.kernels.cuda.__file__).parent.glob("*.py")
    names = {
        name for path in sources for name in re.findall(r"def (\w+_kernel)\(", path.read_text())
    }
    assert {(each["name"], each["capability"]) for each in compiled} == {
        (name, capability) for name in names
    }
    for each in compiled:
        assert each["binary_bytes"] > 0
        assert each["shared_bytes"] <= shared_kib * 1024, each
        multiplies = capability >= 80 and each["name"] in ("attend_kernel", "product_kernel")
        assert each["tensor_cores"] == multiplies, each
        assert each["loads_ahead"] or not multiplies, each
    for size in (64, 128, 256):
        wide, narrow = (
            (e["queries"], e["warps_in_a_row"]) for e in compiled if e["head_size"] == size
        )
        assert wide == narrow or wide[1] == narrow[1] == [1], "they would sum a row differently"
