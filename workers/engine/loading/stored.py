"""Filling a fused family's model from a folder's tensors, which stay maps of their files."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from tokenspool.errors import first_line
from tokenspool.workers.checkpoints.files import shards_in
from tokenspool.workers.engine.loading.errors import UnsupportedModelError
from tokenspool.workers.engine.memory.mapped import page_releaser
from tokenspool.workers.engine.models.config import TEXT_MODEL_NAMES
from tokenspool.workers.engine.models.experts import MATRICES, routers, unstack
from tokenspool.workers.engine.models.families import mixture_of
from tokenspool.workers.engine.models.meta import restore_buffers
from tokenspool.workers.engine.quantization.modules import Weight, floats_of, stand_in
from tokenspool.workers.engine.quantization.weight import QuantizedWeight

Tensors = dict[str, Tensor]
# From a module's path, its tensors and its weight's shape to that weight, if it is quantized.
ReadMatrix = Callable[[str, Tensors, tuple[int, ...]], Weight | None]


def fill(
    model: Any, folder: Path, dtype: torch.dtype | None, read_matrix: ReadMatrix | None = None
) -> Any:
    """Give a meta model its weights, with floats in `dtype` or else in their stored type."""
    stored, kept_floats = _map_modules(folder, model.config), set(routers(model))
    if model.config.tie_word_embeddings and not stored["model.embed_tokens"]:
        stored["model.embed_tokens"] = stored.pop("lm_head", {})
    is_tied = _is_tied(stored, model.config.tie_word_embeddings)
    for path, module in list(model.named_modules()):
        if path == "lm_head" and is_tied:
            continue
        tensors, shapes = stored[path], _shapes(module)
        shape = shapes.get("weight")
        if shape and read_matrix and (weight := read_matrix(path, tensors, shape)):
            # AutoGPTQ stores a bias of zeros where the model has none.
            if "bias" in tensors and tensors["bias"].any():
                shapes["bias"] = (weight.outputs,)
            may_look_up = isinstance(weight, QuantizedWeight)
            if module in kept_floats or (isinstance(module, nn.Embedding) and not may_look_up):
                tensors = tensors | {"weight": floats_of(weight, torch.device("cpu"))}
            else:
                del shapes["weight"]
                model.set_submodule(path, module := stand_in(module, weight, model.config.dtype))
        for name, shape in shapes.items():
            if name not in tensors or tensors[name].shape != shape:
                raise UnsupportedModelError(f"it has no {path}.{name} of the shape {[*shape]}")
            values = tensors[name].to(dtype or tensors[name].dtype)
            if values is not tensors[name] and values.ndim > 1:
                page_releaser(tensors[name])()
            setattr(module, name, nn.Parameter(values, requires_grad=False))
    if is_tied:
        table = model.model.embed_tokens.weight
        if isinstance(table, QuantizedWeight):
            model.lm_head = stand_in(model.lm_head, table, model.config.dtype)
        else:
            model.lm_head.weight = table
    restore_buffers(model)
    model.set_attn_implementation("eager")
    return model


def map_tensors(file: Path) -> dict[str, Tensor]:
    try:
        return transformers.modeling_utils.load_state_dict(str(file))
    except Exception as error:
        reason = first_line(error)
        raise UnsupportedModelError(f"its {file.name} does not load: {reason}") from error


def name_in_model(name: str, config: Any) -> str:
    """Turn a published checkpoint's name for a module or a tensor into the text model's."""
    mixture = mixture_of(config)
    for old, new in (*TEXT_MODEL_NAMES.items(), *(mixture.renamed if mixture else ())):
        name = re.sub(old, new, name)
    return name


def _map_modules(folder: Path, config: Any) -> dict[str, Tensors]:
    """Map the files, and return each module's tensors under its name in the text model."""
    modules: dict[str, Tensors] = defaultdict(dict)
    for file in _files(folder):
        for name, tensor in map_tensors(file).items():
            path, _, part = name_in_model(name, config).rpartition(".")
            modules[path][part] = tensor
    if mixture := mixture_of(config):
        for path in [path for path in modules if path.endswith(mixture.experts)]:
            try:
                experts = list(unstack(modules.pop(path), mixture))
            except (IndexError, RuntimeError, TypeError, ValueError) as error:
                raise UnsupportedModelError(f"its {path} are no stacks of matrices") from error
            for number, expert in enumerate(experts):
                for matrix, tensors in zip(MATRICES, expert, strict=True):
                    modules[f"{path}.{number}.{matrix}"] = tensors
    return modules


def _files(folder: Path) -> list[Path]:
    for whole in ("model.safetensors", "pytorch_model.bin"):
        if (folder / whole).exists():
            return [folder / whole]
        if (index := folder / f"{whole}.index.json").exists():
            try:
                return shards_in(index)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise UnsupportedModelError(f"its {index.name} is unusable") from error
    # AutoGPTQ names its one file after the bits and the group size.
    files = [file for file in folder.glob("*.safetensors") if "adapter" not in file.name]
    if len(files) != 1:
        raise UnsupportedModelError("it has no model.safetensors, and no index of several files")
    return files


def _is_tied(stored: dict[str, Tensors], by_config: bool) -> bool:
    """Tell whether the head is the embedding. Some tools store a copy of a tied one."""
    head, table = stored["lm_head"], stored["model.embed_tokens"]
    if not head or not by_config:
        return not head and by_config
    if "weight" not in head or "weight" not in table:
        return False
    ends = (head["weight"], table["weight"])
    if ends[0].shape != ends[1].shape:
        return False
    release = page_releaser(*ends)
    for parts in zip(*(end.split(4096) for end in ends), strict=True):
        if not torch.equal(*parts):
            return False
        release()
    return True


def _shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(each.shape) for name, each in module.named_parameters(recurse=False)}
