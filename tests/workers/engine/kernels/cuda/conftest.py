"""With a GPU these tests run on it. Without one, Triton's interpreter runs the same kernels."""

import importlib
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton.language

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    # Triton's own library picks its mode on import, and transformers may have imported it already.
    importlib.reload(triton.language.standard)
    importlib.reload(triton.language)


@pytest.fixture(autouse=True)
def _loops_in_an_old_interpreter(monkeypatch):
    """Triton 3.6, of torch 2.11, reads a loop's bounds in a way that numpy 2.4 refuses."""
    from triton.runtime import interpreter

    def patch(tensor, scope, own=interpreter._patch_lang_tensor):
        own(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch)


@pytest.fixture(autouse=True)
def _products_that_do_not_depend_on_their_tile(monkeypatch):
    """numpy's BLAS sums a row by its place in a tile. In float64 that is lost in the rounding."""
    from triton.runtime import interpreter

    def matmul(a, b, dtype):
        return (a.astype(np.float64) @ b).astype(dtype)

    monkeypatch.setattr(interpreter, "np", SimpleNamespace(**vars(np) | {"matmul": matmul}))


@pytest.fixture(autouse=True)
def _fp8_rounded_to_the_nearest(monkeypatch):
    """The interpreter's own cast loses a carry into the exponent."""
    from triton.runtime import interpreter

    def convert(x, source, target, mode, own=interpreter._convert_float):
        if target != triton.language.float8e4nv:
            return own(x, source, target, mode)
        return torch.tensor(x).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and this machine has none")


@pytest.fixture(
    scope="session",
    params=[pytest.param("cuda:0", marks=pytest.mark.gpu) if torch.cuda.is_available() else "cpu"],
)
def device(request: pytest.FixtureRequest) -> torch.device:
    return torch.device(request.param)


@pytest.fixture(params=["float32", "float16", pytest.param("bfloat16", marks=pytest.mark.gpu)])
def dtype(request: pytest.FixtureRequest) -> torch.dtype:
    """The interpreter has no bfloat16."""
    return getattr(torch, request.param)


class CountingRecorder:
    """Records real graphs on a GPU. On a CPU a replay calls the function again, which likewise
    sees only the tensors that it was recorded with."""

    replays = 0

    def __call__(self, device: torch.device):
        from tokenspool.workers.engine.kernels.cuda.graphs import CudaRecorder

        record = CudaRecorder(device) if device.type == "cuda" else lambda run: run

        def record_counting(run):
            replay = record(run)

            def counted() -> None:
                self.replays += 1
                replay()

            return counted

        return record_counting


@pytest.fixture
def recorder() -> CountingRecorder:
    return CountingRecorder()


@pytest.fixture(autouse=True)
def _seed_and_small_grids(monkeypatch):
    """The interpreter runs a grid's programs one by one, the idle ones too."""
    from tokenspool.workers.engine.kernels.cuda import attention, experts, products

    torch.manual_seed(0)
    monkeypatch.setattr(products, "_holds", {})
    monkeypatch.setattr(products, "MIN_TRIED_OUTPUTS", 2)
    monkeypatch.setattr(products.Products, "may_use_cublas", True)
    if not torch.cuda.is_available():
        monkeypatch.setattr(products, "SIZES", (2, 4, 8, 16, 24, 48, 96))
        monkeypatch.setattr(products, "MIN_PROGRAMS", 1)
        monkeypatch.setattr(experts, "SORT_BLOCK", 4)
        monkeypatch.setattr(attention, "MIN_WIDE_PROGRAMS", 1)
        monkeypatch.setattr(attention, "MIN_NARROW_PROGRAMS", 1)
