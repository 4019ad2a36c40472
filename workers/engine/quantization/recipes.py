"""What `--quantize` does: which format each matrix gets, and which of its columns matter most.

Every machine must arrive at the same codes, so nothing here runs the model, and no sum depends on
the order in which torch adds.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokenspool.workers.engine.models.experts import find
from tokenspool.workers.engine.models.families import Family, MlpNames
from tokenspool.workers.engine.quantization.weight import GROUP, Format, Offset, QuantizedRows

# A job is bound to this label. Count it up with any change that gives a matrix other codes.
LABELS = {"int8": "int8-1", "int4": "int4-1", "fp8": "fp8-1"}
MAX_BLOCK = 512
# Errors in these cost the most for their size.
MORE_BITS = {"lm_head": 6, "v_proj": 6, "qkv_proj": 5}
# So do those in the down projections of this share of the layers, at either end.
OUTER_LAYERS = 1 / 8
# Of the mean. The estimates are rough, so no column counts for nothing.
LEAST_IMPORTANCE = 0.1

# Quantizes a module given its columns' importance, and returns its rows' energies.
Convert = Callable[[str, Tensor], Tensor]


def format_for(recipe: str, path: str, inputs: int, layers: int) -> Format | None:
    """Choose the format of the module at `path`, or return None if it has to stay in floats."""
    if inputs % GROUP:
        return None
    if recipe == "int8":
        return Format(8, GROUP)
    *parents, name = path.split(".")
    bits = MORE_BITS.get(name, 4)
    if name == "down_proj":
        layer = int(parents[2])
        bits = 6 if min(layer, layers - 1 - layer) < int(layers * OUTER_LAYERS) else 4
    block = max(size for size in range(GROUP, MAX_BLOCK + 1, GROUP) if inputs % size == 0)
    return Format(bits, block, Offset.MINIMUM, GROUP)


def round_to_bytes(weights: Tensor) -> QuantizedRows:
    """Quantize to 8 bits, where a search would gain nothing."""
    blocks = weights.view(len(weights), -1, GROUP)
    scales = (blocks.abs().amax(2) * (1 / 127)).half()
    steps = blocks / scales.float().clamp(min=2**-24)[..., None]
    codes = steps.round_().clamp_(-127, 127).add_(128).to(torch.uint8)
    return QuantizedRows(Format(8, GROUP), codes.flatten(1), scales)


def convert_in_order(model: Any, family: Family, convert: Convert) -> None:
    """Convert the layers and then the head, with each input's mean square as its importance.

    That is estimated from the weights alone. An input from a norm is as large as the norm's weight
    and as its channel of the residual stream, which is large where the earlier layers' rows for it
    are. An input from a matrix is as large as its row there.
    """
    stream = torch.ones(model.config.hidden_size, dtype=torch.float64)

    def gain(norm: Any) -> Tensor:
        weight: Tensor = norm.weight.double() + family.norm_offset
        return weight * weight

    def run(paths: list[str], importance: Tensor) -> Tensor:
        floored = (_relative(importance) + LEAST_IMPORTANCE).float()
        return torch.cat([convert(path, floored) for path in paths]).double()

    def written(energies: Tensor, layer: Any, norm: str | None) -> Tensor:
        return _relative(energies * gain(getattr(layer, norm)) if norm else energies)

    def run_mlp(layer: str, names: MlpNames, normed: Tensor) -> Tensor:
        gate, up = run([f"{layer}.{name}" for name in names.gate_up], normed).chunk(2)
        return run([f"{layer}.{names.down}"], gate * up)

    for index, layer in enumerate(model.model.layers):
        attention = f"model.layers.{index}.self_attn"
        size, kv_heads = layer.self_attn.head_dim, model.config.num_key_value_heads
        normed = gain(layer.input_layernorm) * stream * stream
        values = run([f"{attention}.{name}" for name in family.qkv], normed)[-kv_heads * size :]
        mixed = values.view(kv_heads, size).repeat(1, model.config.num_attention_heads // kv_heads)
        energies = run([f"{attention}.o_proj"], mixed.flatten())
        stream += written(energies, layer, family.attention_output_norm)
        normed = gain(getattr(layer, family.mlp_norm)) * stream * stream
        each = [run_mlp(f"model.layers.{index}", names, normed) for names in _mlps(layer, family)]
        stream += written(sum(each[1:], each[0]), layer, family.mlp_output_norm)
    run(["lm_head"], gain(model.model.norm) * stream * stream)


def _mlps(layer: Any, family: Family) -> list[MlpNames]:
    if not (names := family.mixture) or not (experts := find(layer, names.experts)):
        return [family.mlp]
    return [*map(names.expert, range(len(experts))), *filter(None, [names.shared])]


def _relative(values: Tensor) -> Tensor:
    """Divide by the mean, or return ones if there is none to divide by."""
    total = math.fsum(values.tolist())
    return values * (len(values) / total) if 0 < total < math.inf else torch.ones_like(values)
