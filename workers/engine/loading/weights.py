"""Reading a checkpoint into transformers' model, as a map of its files wherever that can be."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import logging as transformers_logging

from tokenspool.errors import first_line
from tokenspool.workers.checkpoints.files import weights_in
from tokenspool.workers.engine.loading.errors import NeedsOtherEngineError, UnsupportedModelError
from tokenspool.workers.engine.loading.stored import Tensors, fill
from tokenspool.workers.engine.memory.budget import in_units
from tokenspool.workers.engine.memory.host import HostMeter
from tokenspool.workers.engine.models.config import TEXT_MODEL_NAMES, served_config
from tokenspool.workers.engine.models.experts import split_experts
from tokenspool.workers.engine.models.families import mixture_of
from tokenspool.workers.engine.models.fused import can_fuse
from tokenspool.workers.engine.models.meta import meta_model

# Outside the fused families, transformers stacks the tensors of such experts into one.
ONE_EXPERT = re.compile(r"\bexperts\.\d+\.")


@dataclass(frozen=True)
class DenseCheckpoint:
    """A folder whose weights are floats."""

    folder: Path
    config: Any
    quantization = ""

    def outline(self, dtype: torch.dtype) -> Any:
        try:
            return split_experts(meta_model(self.config, dtype))
        except Exception as error:
            reason = first_line(error)
            raise UnsupportedModelError(f"its config.json is unusable: {reason}") from error

    def read(self, dtype: torch.dtype, device: torch.device) -> Any:
        # In its stored type it stays a map of its files, and is cast on its way to the GPU.
        cast_to = None if device.type != "cpu" and can_fuse(self.config) else dtype
        tensors = _stored_tensors(self.folder)
        _refuse_codes(tensors)
        _check_host_memory(tensors, cast_to, stacks_experts=not can_fuse(self.config))
        return read_weights(self.folder, cast_to)


def read_weights(folder: Path, dtype: torch.dtype | None) -> Any:
    """Read the text model in `dtype`, or in its stored type."""
    try:
        stored = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config = served_config(stored)
        if mixture_of(config):
            outline = DenseCheckpoint(folder, config).outline(
                dtype or config.dtype or torch.float32
            )
            return fill(outline, folder, dtype)
        inner = {} if config is stored else {"config": config, "key_mapping": TEXT_MODEL_NAMES}
        # Eager attention is the one that has every variant: softcaps and sinks too.
        with quiet_transformers():
            outcome: Any = transformers.AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=dtype or "auto",
                attn_implementation="eager",
                trust_remote_code=False,
                output_loading_info=True,
                **inner,
            )
    except UnsupportedModelError:
        raise
    except Exception as error:
        raise UnsupportedModelError(f"its weights do not load: {first_line(error)}") from error
    source, report = outcome
    missing = sorted(report["missing_keys"])
    if inner and missing == ["lm_head.weight"] and getattr(stored, "tie_word_embeddings", False):
        source.lm_head.weight = source.get_input_embeddings().weight
    elif missing:
        raise UnsupportedModelError(f"it lacks {len(missing)} weights, such as {missing[0]}")
    return source.eval().requires_grad_(False)


def _refuse_codes(tensors: Tensors) -> None:
    """Cast without their scales, codes would pass the self-check and make nonsense."""
    for name, tensor in tensors.items():
        if name.endswith(("weight", "_proj")) and tensor.itemsize == 1:
            kind = str(tensor.dtype).removeprefix("torch.")
            raise NeedsOtherEngineError(
                f"its {name} is quantized ({kind}), and its config.json has no quantization_config"
            )


def _check_host_memory(tensors: Tensors, dtype: torch.dtype | None, stacks_experts: bool) -> None:
    """Refuse a checkpoint if what `read_weights` would copy does not fit the host's memory."""
    experts = cast = 0
    for name, tensor in tensors.items():
        size = tensor.numel() * (dtype or tensor.dtype).itemsize
        if stacks_experts and ONE_EXPERT.search(name):
            experts += size
        elif dtype and tensor.is_floating_point() and tensor.dtype != dtype:
            cast += size
    if experts + cast > (free := HostMeter().free()):
        parts = [f"{in_units(experts)} of experts"] if experts else []
        parts += [f"{in_units(cast)} of weights that change their type"] if cast else []
        raise NeedsOtherEngineError(
            f"loading it copies {' and '.join(parts)} into the host's memory,"
            f" of which {in_units(max(0, free))} is free"
        )


def _stored_tensors(folder: Path) -> Tensors:
    """Return the checkpoint's tensors without their values."""
    tensors: Tensors = {}
    for file in weights_in(folder):
        with contextlib.suppress(Exception):  # Reading it says what is wrong.
            tensors |= transformers.modeling_utils.load_state_dict(str(file), map_location="meta")
    return tensors


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' progress bar and table of weights, which would bury our one line."""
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
