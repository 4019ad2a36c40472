"""A model with shapes and no values, which shows its exact sizes before anything is loaded."""

from copy import deepcopy
from typing import Any

import torch
import transformers
from torch import nn

from tokenspool.workers.engine.kernels.interface import KvShape
from tokenspool.workers.engine.kernels.plain import PlainKernels
from tokenspool.workers.engine.memory.budget import KvCost
from tokenspool.workers.engine.models.experts import Experts
from tokenspool.workers.engine.models.general import GeneralModel
from tokenspool.workers.engine.quantization.modules import Weight

META = torch.device("meta")


def meta_model(config: Any, dtype: torch.dtype) -> Any:
    """Build the model on torch's meta device, where it takes no memory."""
    # transformers writes the type and the attention's name into the config that it is given.
    with META:
        model = transformers.AutoModelForCausalLM.from_config(deepcopy(config), dtype=dtype)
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


def active_parameters(model: nn.Module) -> int:
    """Count the weights, less those of the experts that a token does not go through."""
    mixtures = [each for each in model.modules() if isinstance(each, Experts)]
    idle = sum(_count_parameters(each[0]) * (len(each) - each.chosen) for each in mixtures)
    return _count_parameters(model) - idle


def _count_parameters(module: nn.Module) -> int:
    quantized = sum(each.outputs * each.inputs for each in quantized_weights(module))
    return quantized + sum(parameter.numel() for parameter in module.parameters())


def quantized_weights(module: nn.Module) -> set[Weight]:
    weights = (getattr(each, "weight", None) for each in module.modules())
    return {each for each in weights if isinstance(each, Weight)}


def kv_cost(shapes: list[KvShape], dtype: torch.dtype) -> KvCost:
    sizes = [(shape.values_per_token * dtype.itemsize, shape.window) for shape in shapes]
    costs = (KvCost(0, size, window) if window else KvCost(size) for size, window in sizes)
    return sum(costs, KvCost(0))


def traced_kv_shapes(config: Any) -> list[KvShape]:
    """Trace one token to learn each layer's KV shape, which no config field reliably gives."""
    dtype = torch.bfloat16  # the only one in which torch traces experts without values
    return GeneralModel(meta_model(config, dtype), PlainKernels(META, dtype)).kv_shapes
