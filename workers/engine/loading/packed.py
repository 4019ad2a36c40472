"""An AWQ, GPTQ or compressed-tensors checkpoint as a source of weights."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tokenspool.errors import first_line
from tokenspool.workers.checkpoints.files import shards_in
from tokenspool.workers.engine.loading.errors import NeedsOtherEngineError, UnsupportedModelError
from tokenspool.workers.engine.loading.weights import DenseCheckpoint, map_tensors
from tokenspool.workers.engine.memory.mapped import page_releaser
from tokenspool.workers.engine.models.config import TEXT_MODEL_NAMES
from tokenspool.workers.engine.models.meta import restore_buffers
from tokenspool.workers.engine.quantization.held import HeldMatrix
from tokenspool.workers.engine.quantization.modules import stand_in
from tokenspool.workers.engine.quantization.packed import WIDTHS, Packing, packed_weight
from tokenspool.workers.engine.quantization.weight import (
    GROUP,
    Format,
    Offset,
    QuantizedRows,
    QuantizedWeight,
)

PACKINGS = {
    ("awq", "gemm"): Packing.AWQ,
    ("gptq", "gptq"): Packing.GPTQ,
    ("gptq", "gptq_v2"): Packing.GPTQ_V2,
    ("compressed-tensors", "pack-quantized"): Packing.COMPRESSED,
}
# What a method's format is where config.json does not say.
USUAL_FORMATS = {"awq": "gemm", "gptq": "gptq", "compressed-tensors": "dense"}
Tensors = dict[str, Tensor]


class Scheme(NamedTuple):
    """What config.json says of the matrices. Single ones may differ, as their tensors show."""

    packing: Packing
    bits: int
    group_size: int  # -1 for a whole row
    has_zero_points: bool = True


class PackedCheckpoint:
    def __init__(self, folder: Path, config: Any):
        self._folder, self.config = folder, deepcopy(config)
        try:
            self._scheme = _read_scheme(config.quantization_config)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            reason = f"{type(error).__name__}: {first_line(error)}"
            raise UnsupportedModelError(
                f"its quantization_config is unusable ({reason})"
            ) from error
        del self.config.quantization_config
        self.quantization = f"{self._scheme.packing.value} int{self._scheme.bits}"

    def outline(self, dtype: torch.dtype) -> Any:
        """Build the model as most such checkpoints are: only the layers' matrices are quantized."""
        model, scheme = DenseCheckpoint(self._folder, self.config).outline(dtype), self._scheme
        offset = Offset.ZERO_POINT if scheme.has_zero_points else Offset.CENTRE
        for path, module in list(model.named_modules()):
            if isinstance(module, nn.Linear) and path != "lm_head":
                outputs, inputs = module.weight.shape
                if inputs % GROUP:
                    reason = f"its {path} has {inputs} inputs, which is no multiple of {GROUP}"
                    raise NeedsOtherEngineError(reason)
                form = Format(scheme.bits, math.gcd(inputs, max(0, scheme.group_size)), offset)
                weight = HeldMatrix(form, outputs, inputs).weight()
                model.set_submodule(path, stand_in(module, weight, dtype))
        return model

    def read(self, dtype: torch.dtype, device: torch.device) -> Any:
        model = DenseCheckpoint(self._folder, self.config).outline(dtype)
        stored = _map_modules(self._folder)
        is_tied = _is_tied(stored, self.config.tie_word_embeddings)
        for path, module in list(model.named_modules()):
            if path == "lm_head" and is_tied:
                continue
            tensors, shapes = stored[path], _shapes(module)
            if "weight" in shapes and self._scheme.packing.codes_name in tensors:
                weight = self._matrix(path, tensors, *shapes.pop("weight"))
                # AutoGPTQ stores a bias of zeros where the model has none.
                if "bias" in tensors and tensors["bias"].any():
                    shapes["bias"] = (weight.outputs,)
                model.set_submodule(path, module := stand_in(module, weight, dtype))
            for name, shape in shapes.items():
                if name not in tensors or tensors[name].shape != shape:
                    raise UnsupportedModelError(f"it has no {path}.{name} of the shape {[*shape]}")
                values = tensors[name].to(dtype) if device.type == "cpu" else tensors[name]
                if values is not tensors[name] and values.ndim > 1:
                    page_releaser(tensors[name])()
                setattr(module, name, nn.Parameter(values, requires_grad=False))
        if is_tied:
            table = model.model.embed_tokens.weight
            if isinstance(table, QuantizedWeight):
                model.lm_head = stand_in(model.lm_head, table, dtype)
            else:
                model.lm_head.weight = table
        restore_buffers(model)
        model.set_attn_implementation("eager")
        return model

    def _matrix(self, path: str, tensors: Tensors, *shape: int) -> QuantizedWeight:
        scheme = self._scheme
        with _faults_named(path):
            if len(shape) != 2:
                raise NeedsOtherEngineError("is quantized, and is no matrix")
            weight = packed_weight(scheme.packing, tensors, shape[0], shape[1], scheme.group_size)
        releasers: list[Callable[[], None]] = [page_releaser(each) for each in tensors.values()]

        def read(start: int, stop: int) -> QuantizedRows:
            with _faults_named(path):
                rows = weight.read(start, stop)
            for release in releasers:
                release()
            return rows

        return replace(weight, read=read)


def _read_scheme(given: dict[str, Any]) -> Scheme:
    """Read a quantization_config, and refuse a kind that is not read here."""
    method = str(given.get("quant_method") or "a method with no name").lower()
    names = ["checkpoint_format", "format"] if method != "awq" else ["version", "format"]
    kind = str(next(filter(None, map(given.get, names)), USUAL_FORMATS.get(method))).lower()
    kind = "marlin" if given.get("is_marlin_format") else kind
    kind = "llm-awq" if given.get("backend") == "llm-awq" else kind

    def refusal(how: str) -> NeedsOtherEngineError:
        return NeedsOtherEngineError(f"its weights are quantized with {method}{how}")

    if not (packing := PACKINGS.get((method, kind))):
        known = " or ".join(each for name, each in PACKINGS if name == method)
        others = ", ".join(USUAL_FORMATS)
        raise refusal(f" as {kind}, not as {known}" if known else f", not with one of {others}")
    schemes = []
    if packing == Packing.COMPRESSED:
        sparsity = (given.get("sparsity_config") or {}).get("format", "dense")
        if given.get("transform_config") or sparsity != "dense":
            raise refusal(", and rotated or stored sparse")
        for group in given["config_groups"].values():
            weights = group["weights"]
            strategy = weights.get("strategy") or "group"
            if group.get("input_activations") or group.get("output_activations"):
                raise refusal(", and so are its activations")
            if weights.get("type", "int") != "int" or strategy not in ("group", "channel"):
                raise refusal(", but not to integers by group or by channel")
            bits, size = int(weights["num_bits"]), int(weights.get("group_size") or -1)
            schemes.append(Scheme(packing, bits, size, not weights.get("symmetric", True)))
    else:
        bits = int(given.get("bits") or given.get("w_bit") or 4)
        schemes.append(Scheme(packing, bits, int(given.get("group_size") or 128)))
    for scheme in schemes:
        if scheme.bits not in (widths := (4,) if packing == Packing.AWQ else WIDTHS):
            raise refusal(f" to {scheme.bits} bits, not to {' or '.join(map(str, widths))}")
        if scheme.group_size > 0 and scheme.group_size % GROUP:
            raise refusal(f" in groups of {scheme.group_size}, which is no multiple of {GROUP}")
    return schemes[0]


def _map_modules(folder: Path) -> dict[str, Tensors]:
    """Map the files, and return each module's tensors under its name in the text model."""
    modules: dict[str, Tensors] = defaultdict(dict)
    for file in _files(folder):
        for name, tensor in map_tensors(file).items():
            for old, new in TEXT_MODEL_NAMES.items():
                name = re.sub(old, new, name)
            path, _, part = name.rpartition(".")
            modules[path][part] = tensor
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
    releasers = [page_releaser(end) for end in ends]
    for parts in zip(*(end.split(4096) for end in ends), strict=True):
        if not torch.equal(*parts):
            return False
        for release in releasers:
            release()
    return True


def _shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(each.shape) for name, each in module.named_parameters(recurse=False)}


@contextmanager
def _faults_named(path: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedModelError as error:
        raise type(error)(f"its {path} {error}") from error
