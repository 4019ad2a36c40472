"""A model with shapes and no values, which shows its exact sizes before anything is loaded."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from tokenspool.workers.engine.kernels.interface import KvShape
from tokenspool.workers.engine.kernels.plain import PlainKernels
from tokenspool.workers.engine.memory.budget import KvCost
from tokenspool.workers.engine.models.general import GeneralModel
from tokenspool.workers.engine.quantization.weight import QuantizedWeight

META = torch.device("meta")


def meta_model(config: Any, dtype: torch.dtype) -> Any:
    """Build the model on torch's meta device, where it takes no memory."""
    # transformers writes the type and the attention's name into the config that it is given.
    with META:
        model = AutoModelForCausalLM.from_config(deepcopy(config), dtype=dtype)
    return model.eval()


def restore_buffers(model: Any) -> None:
    """Give values to the buffers of a fused family's model that was built on the meta device."""
    decoder = model.model
    decoder.rotary_emb = type(decoder.rotary_emb)(model.config)
    if scale := getattr(decoder.embed_tokens, "scalar_embed_scale", None):
        decoder.embed_tokens.embed_scale = torch.tensor(scale)


def weights_bytes(module: nn.Module) -> int:
    """Add up the bytes of a module's weights. A tied weight counts once."""
    quantized = sum(each.nbytes for each in quantized_weights(module))
    return quantized + sum(parameter.nbytes for parameter in module.parameters())


def count_parameters(module: nn.Module) -> int:
    quantized = sum(each.outputs * each.inputs for each in quantized_weights(module))
    return quantized + sum(parameter.numel() for parameter in module.parameters())


def quantized_weights(module: nn.Module) -> set[QuantizedWeight]:
    weights = (getattr(each, "weight", None) for each in module.modules())
    return {each for each in weights if isinstance(each, QuantizedWeight)}


def kv_cost(shapes: list[KvShape], dtype: torch.dtype) -> KvCost:
    sizes = [(shape.values_per_token * dtype.itemsize, shape.window) for shape in shapes]
    costs = (KvCost(0, size, window) if window else KvCost(size) for size, window in sizes)
    return sum(costs, KvCost(0))


def traced_kv_shapes(config: Any) -> list[KvShape]:
    """Trace one token to learn each layer's KV shape, which no config field reliably gives."""
    dtype = torch.bfloat16  # the only one in which torch traces experts without values
    return GeneralModel(meta_model(config, dtype), PlainKernels(META, dtype)).kv_shapes
