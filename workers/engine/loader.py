"""Loading a checkpoint into the fastest forward pass and kernels that pass the self-check."""

import contextlib
import ctypes
import gc
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from tasks.errors import first_line
from workers.engine.engine import is_out_of_memory
from workers.engine.kernels.build import BuildError, runnable_sets
from workers.engine.kernels.interface import Kernels
from workers.engine.kernels.native import NATIVE_DTYPES, NativeKernels
from workers.engine.kernels.plain import PlainKernels
from workers.engine.models.config import context_length, refusal
from workers.engine.models.fused import FusedModel, can_fuse
from workers.engine.models.general import GeneralModel
from workers.engine.models.interface import Model
from workers.engine.selfcheck import SelfCheck

log = logging.getLogger(__name__)


class UnsupportedModelError(Exception):
    """The message says why, as a clause that follows the model's name."""


@dataclass(frozen=True)
class LoadOptions:
    device: torch.device
    kernel_dir: Path
    dtype: str = "auto"
    kernels: str = "auto"
    threads: int = 1


@dataclass(frozen=True)
class Loaded:
    model: Model
    context_length: int
    vocabulary_size: int
    weights_bytes: int

    @property
    def kv_bytes_per_token(self) -> int:
        values = sum(s.kv_heads * (s.key_size + s.value_size) for s in self.model.kv_shapes)
        return values * self.model.kernels.dtype.itemsize


def read_config(folder: Path) -> Any:
    """The model's configuration, if it is one that can be served."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise UnsupportedModelError(f"its config.json is unusable: {first_line(error)}") from error
    if reason := refusal(config):
        raise UnsupportedModelError(reason)
    return config


def load(folder: Path, options: LoadOptions) -> Loaded:
    config = read_config(folder)
    dtype = _choose_dtype(config, options)
    problem = ""
    for kernels in _kernels_to_try(options, dtype):
        if problem:
            log.warning("%s; trying the %s kernels", problem, kernels.name)
        outcome = _build(folder, config, kernels)
        _return_freed_memory()
        if isinstance(outcome, Loaded):
            return outcome
        problem = f"the self-check failed on the {kernels.name} kernels: {outcome}"
    raise UnsupportedModelError(problem)


@torch.no_grad()
def _build(folder: Path, config: Any, kernels: Kernels) -> Loaded | str:
    source = _read_weights(folder, kernels.dtype)
    weights_bytes = sum(parameter.nbytes for parameter in source.parameters())
    try:
        check = SelfCheck(source.to(kernels.device))
        model: Model = (FusedModel if can_fuse(config) else GeneralModel)(source, kernels)
        mismatch = check.mismatch(model)
    except Exception as error:
        if is_out_of_memory(error):
            size = f"{weights_bytes / 1e9:.1f} GB of weights"
            raise UnsupportedModelError(f"its {size} do not fit on {kernels.device}") from error
        return f"{type(error).__name__}: {first_line(error)}"
    return mismatch or Loaded(model, context_length(config), check.vocabulary_size, weights_bytes)


def _read_weights(folder: Path, dtype: torch.dtype) -> Any:
    try:
        # Eager attention is the one that has every variant: softcaps and sinks too.
        with _quiet_transformers():
            outcome: Any = AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=dtype,
                attn_implementation="eager",
                trust_remote_code=False,
                output_loading_info=True,
            )
    except Exception as error:
        raise UnsupportedModelError(f"its weights do not load: {first_line(error)}") from error
    source, report = outcome
    if missing := sorted(report["missing_keys"]):
        raise UnsupportedModelError(f"it lacks {len(missing)} weights, such as {missing[0]}")
    return source.eval().requires_grad_(False)


@contextlib.contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Its progress bar and its table of weights would bury the one line that we report."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    hook = transformers_logging.set_tqdm_hook(
        lambda bar, args, options: bar(*args, **options | {"disable": True})
    )
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(hook)
        transformers_logging.set_verbosity(verbosity)


def _choose_dtype(config: Any, options: LoadOptions) -> torch.dtype:
    if options.dtype != "auto":
        named: torch.dtype = getattr(torch, options.dtype)
        return named
    stored: torch.dtype = config.dtype
    if stored not in (torch.float16, torch.bfloat16):
        return torch.float32
    if options.device.type == "cpu":
        return torch.bfloat16
    return stored if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def _kernels_to_try(options: LoadOptions, dtype: torch.dtype) -> Iterator[Kernels]:
    native = options.device.type == "cpu" and dtype in NATIVE_DTYPES
    runnable = runnable_sets() if native else []
    wanted = [each for each in runnable if options.kernels in ("auto", each.name)]
    if not wanted and options.kernels not in ("auto", "plain"):
        names = ", ".join([*(each.name for each in runnable), "plain"])
        raise UnsupportedModelError(f"--kernels {options.kernels} cannot run it here; use {names}")
    failure = None
    for instructions in wanted:
        try:
            kernels = NativeKernels(instructions, dtype, options.threads, options.kernel_dir)
        except BuildError as error:
            failure = error
            continue
        failure = None
        yield kernels
        break
    if failure:
        log.warning("Using the slower plain torch kernels, as the native ones fail: %s", failure)
    yield PlainKernels(options.device, dtype)


def _return_freed_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
