"""The facts that a plan starts from: a model's exact sizes, and this machine's memory."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tokenspool.commands.server.plan.arrangements import Footprint
from tokenspool.errors import StartError, first_line
from tokenspool.workers.checkpoints.files import base_of, find_model
from tokenspool.workers.checkpoints.vision import read_vision, whole_config
from tokenspool.workers.engine.loading.adapter import Adapter
from tokenspool.workers.engine.loading.errors import NeedsOtherEngineError, UnsupportedModelError
from tokenspool.workers.engine.loading.gpu_faults import check_devices
from tokenspool.workers.engine.loading.loader import (
    LoadOptions,
    choose_dtype,
    open_checkpoint,
    prepare,
)
from tokenspool.workers.engine.memory.host import memory_limit
from tokenspool.workers.engine.models.config import context_length
from tokenspool.workers.engine.models.families import mixture_of
from tokenspool.workers.engine.models.fused import can_fuse
from tokenspool.workers.engine.models.meta import (
    active_parameters,
    kv_cost,
    traced_kv_shapes,
    weights_bytes,
)
from tokenspool.workers.engine.quantization.fp8 import FP8
from tokenspool.workers.engine.scheduler import MAX_SCORED_ROWS
from tokenspool.workers.engine.vision.footprint import mutual_rows, tower_bytes, working_bytes


def of_model(
    name: str,
    revision: str | None,
    dtype_name: str,
    on_gpu: bool | None = False,
    quantize: str | None = None,
) -> Footprint:
    """Size a model. With None for `on_gpu`, the device is one that takes its kind of weights."""
    folder = find_model(name, revision)
    base = base_of(folder)
    try:
        stored = open_checkpoint(base.folder if base else folder)
        if on_gpu is None:
            on_gpu = (quantize or stored.quantization) == FP8
        options = LoadOptions(
            torch.device("cuda" if on_gpu else "cpu"), Path(), quantize=quantize or ""
        )
        checkpoint, adapter = prepare(stored, options, Adapter(folder) if base else None)
        config = checkpoint.config
        # A GPU may choose the other 16-bit type, which has the same size.
        dtype = choose_dtype(config, dtype_name, torch.device("cpu"))
        model, shapes = checkpoint.outline(dtype), traced_kv_shapes(config)
        if adapter:
            adapter.merge_into(model)
    except NeedsOtherEngineError as error:
        raise StartError(
            f"the built-in engine cannot serve {name}: {error}; `up` serves it on an outside engine"
        ) from error
    except UnsupportedModelError as error:
        raise StartError(f"{name} cannot be served: {error}") from error
    except StartError:
        raise
    except Exception as error:
        raise StartError(f"{name} cannot be sized from its config: {first_line(error)}") from error
    text = model.config.get_text_config()
    footprint = Footprint(
        dtype=str(dtype).removeprefix("torch."),
        quantization=checkpoint.quantization,
        value_bytes=dtype.itemsize,
        weights_bytes=weights_bytes(model),
        parameters=active_parameters(model),
        kv=kv_cost(shapes, dtype),
        context_length=context_length(config),
        hidden_size=text.hidden_size,
        inner_size=_inner_size(text),
        vocabulary_size=text.vocab_size,
        scored_rows=MAX_SCORED_ROWS,
    )
    if not (can_fuse(config) and (vision := read_vision(folder, str))):
        return footprint
    whole = whole_config(folder)
    return replace(
        footprint,
        weights_bytes=footprint.weights_bytes + tower_bytes(whole, dtype),
        image_bytes=partial(working_bytes, whole, vision, dtype),
        mutual_rows=mutual_rows(whole),
    )


def _inner_size(text: Any) -> int:
    """Return a token's width inside the MLP. Each of its experts also gives a state of its own."""
    inner = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
    widest: int = max(inner) if isinstance(inner, list) else inner
    if not mixture_of(text):
        return widest
    expert = getattr(text, "moe_intermediate_size", widest) + text.hidden_size // 3
    return max(widest, int(text.num_experts_per_tok * expert))


def has_gpu() -> bool:
    return torch.cuda.device_count() > 0


def memory_here(on_gpu: bool, number: int = 0) -> int:
    if not on_gpu:
        return memory_limit()
    if not has_gpu():
        raise StartError("This machine has no GPU; give the size of one, such as --memory 24GB")
    check_devices([torch.device("cuda", number)])
    return int(torch.cuda.get_device_properties(number).total_memory)
