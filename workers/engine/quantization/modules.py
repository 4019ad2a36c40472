"""Stand-ins for a transformers model's layers, whose weights are quantized and not in memory.

With them, transformers' own forward pass is the self-check's reference, and the fused model takes
its weights from the same places as ever.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tokenspool.workers.engine.quantization.fp8 import Fp8Weight
from tokenspool.workers.engine.quantization.weight import QuantizedWeight

Weight = QuantizedWeight | Fp8Weight


class QuantizedLinear(nn.Module):
    def __init__(self, weight: Weight, bias: Tensor | None = None):
        super().__init__()
        self.weight = weight
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        out = self.weight.multiply(x)
        return out if self.bias is None else out + self.bias


class QuantizedEmbedding(nn.Module):
    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype, scale: float = 1.0):
        super().__init__()
        self.weight = weight
        self._dtype, self.scalar_embed_scale = dtype, scale

    def forward(self, tokens: Tensor) -> Tensor:
        return (self.weight.rows(tokens) * self.scalar_embed_scale).to(self._dtype)


def stand_in(module: Any, weight: Weight, dtype: torch.dtype) -> nn.Module:
    """Return what takes the place of a linear layer or an embedding, with its bias or scale."""
    if isinstance(module, nn.Embedding | QuantizedEmbedding) and isinstance(
        weight, QuantizedWeight
    ):
        return QuantizedEmbedding(weight, dtype, getattr(module, "scalar_embed_scale", 1.0))
    return QuantizedLinear(weight, module.bias)


def shape_of(weight: Tensor | Weight) -> tuple[int, int]:
    outputs, inputs = (
        (weight.outputs, weight.inputs) if isinstance(weight, Weight) else weight.shape
    )
    return outputs, inputs


def floats_of(weight: Weight, device: torch.device) -> Tensor:
    """Return a whole matrix in float32."""
    if isinstance(weight, Fp8Weight):
        return weight.read(device).floats()
    return weight.floats(0, weight.outputs)
