"""Kernels in plain torch: the reference for the others, and the ones that run on any device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tokenspool.workers.engine.batch import StepBatch
from tokenspool.workers.engine.kernels.interface import (
    NO_TOKEN,
    Activation,
    DecoderLayer,
    DecoderLayers,
    KvLayer,
    KvShape,
    SamplingParams,
    rms_norm,
    uniform,
)
from tokenspool.workers.engine.kernels.plain_attention import PlainKvLayer
from tokenspool.workers.engine.quantization.weight import QuantizedWeight

SAMPLE_BLOCK = 256


@dataclass(frozen=True)
class PlainLinear:
    weight: Tensor
    bias: Tensor | None
    activation: Activation

    def __call__(self, x: Tensor) -> Tensor:
        out = functional.linear(x, self.weight, self.bias)
        return _activate(out, self.activation)

    def rows(self, indices: Tensor) -> Tensor:
        return self.weight[indices]


@dataclass(frozen=True)
class PlainQuantizedLinear:
    """Reads its weights anew at every call, so it takes no memory and much time."""

    parts: Sequence[QuantizedWeight]
    bias: Tensor | None
    activation: Activation
    dtype: torch.dtype

    def __call__(self, x: Tensor) -> Tensor:
        out = torch.cat([part.multiply(x) for part in self.parts], dim=-1)
        out = out if self.bias is None else out + self.bias.to(out.dtype)
        return _activate(out, self.activation)

    def rows(self, indices: Tensor) -> Tensor:
        return self.parts[0].rows(indices).to(self.dtype)


class PlainKernels:
    name = "plain torch"

    def __init__(self, device: torch.device, dtype: torch.dtype):
        self.device = device
        self.dtype = self.activation_dtype = dtype

    def linear(
        self, weight: Tensor, bias: Tensor | None, activation: Activation = Activation.NONE
    ) -> PlainLinear:
        # On a CPU it copies, since a view would keep the whole checkpoint mapped.
        copy = self.device.type == "cpu"
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=copy)
        return PlainLinear(weight.to(self.device, self.dtype, copy=copy), bias, activation)

    def quantized_linear(
        self,
        parts: Sequence[QuantizedWeight],
        bias: Tensor | None,
        activation: Activation = Activation.NONE,
    ) -> PlainQuantizedLinear:
        return PlainQuantizedLinear(parts, bias, activation, self.dtype)

    def kv_layer(self, shape: KvShape, pages: int) -> PlainKvLayer:
        return PlainKvLayer(shape, pages, self.dtype, self.device)

    def decoder_layers(
        self, layers: Sequence[DecoderLayer], pool: Sequence[KvLayer], eps: float
    ) -> DecoderLayers:
        def add(hidden: Tensor, change: Tensor, norm: Tensor | None, scale: float) -> Tensor:
            return hidden.add(change if norm is None else rms_norm(change, norm, eps), alpha=scale)

        def run(hidden: Tensor, batch: StepBatch, cos: Tensor, sin: Tensor) -> Tensor:
            for layer, kv in zip(layers, pool, strict=True):
                qkv = layer.qkv(rms_norm(hidden, layer.attention_norm, eps))
                heads = [layer.attention.heads, layer.shape.kv_heads, layer.shape.kv_heads]
                q, k, v = qkv.unflatten(1, (-1, layer.shape.key_size)).split(heads, dim=1)
                if layer.query_norm is not None and layer.key_norm is not None:
                    q, k = rms_norm(q, layer.query_norm, eps), rms_norm(k, layer.key_norm, eps)
                angles = [each[:, None, layer.rope.start : layer.rope.stop] for each in (cos, sin)]
                q, k = _rotate(q, *angles), _rotate(k, *angles)
                mixed = kv.attend(
                    q, k, v, batch.for_window(layer.attention.window), layer.attention
                )
                change = layer.output(mixed.flatten(1))
                hidden = add(hidden, change, layer.attention_output_norm, layer.residual_scale)
                change = layer.down(layer.gate_up(rms_norm(hidden, layer.mlp_norm, eps)))
                hidden = add(hidden, change, layer.mlp_output_norm, layer.residual_scale)
                if layer.tap:
                    layer.tap.exchange(hidden)
            return hidden

        return run

    def sample(self, logits: Tensor, params: Sequence[SamplingParams]) -> list[int]:
        """Sample by rejection, so that top_p needs no sort.

        A token is in the nucleus if the likelier ones weigh less than top_p. If it is not, neither
        is any token as unlikely, so the next try is among the likelier ones alone. Each try picks
        a block and then a token in it: few boundaries, so rounding rarely changes the pick.
        """
        largest, tokens = logits.max(dim=1)
        finite = largest.isfinite()
        if any(each.temperature for each in params):
            options = torch.tensor([each[:3] for each in params], device=logits.device)
            rows = (finite & (options[:, 0] > 0)).nonzero()[:, 0]
            temperature, top_p, min_p = options[rows, :, None].unbind(1)
            weights = ((logits[rows] - largest[rows, None]) / temperature).exp()
            weights = functional.pad(weights, (0, -weights.shape[1] % SAMPLE_BLOCK))
            nucleus = torch.where(top_p < 1, top_p * weights.sum(1, keepdim=True), torch.inf)
            weights *= weights >= min_p
            turn = 0
            while seeds := [params[row].seed for row in rows.tolist()]:
                blocks = weights.unflatten(1, (-1, SAMPLE_BLOCK))
                block = _pick(blocks.sum(2), [uniform(seed, turn) for seed in seeds])
                inside = blocks.take_along_dim(block[:, :, None], dim=1)[:, 0]
                token = block * SAMPLE_BLOCK + _pick(inside, [uniform(s, turn + 1) for s in seeds])
                tokens[rows] = token[:, 0]
                weights *= weights > weights.gather(1, token)
                likelier = weights.sum(1, keepdim=True)
                again = ((likelier > 0) & (likelier >= nucleus))[:, 0]
                rows, weights, nucleus, turn = rows[again], weights[again], nucleus[again], turn + 2
        return torch.where(finite, tokens, NO_TOKEN).tolist()


def _activate(out: Tensor, activation: Activation) -> Tensor:
    if not activation:
        return out
    gate, up = out.chunk(2, dim=-1)
    if activation == Activation.GELU_TANH:
        return functional.gelu(gate, approximate="tanh") * up
    return functional.silu(gate) * up


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)


def _pick(weights: Tensor, fractions: list[float]) -> Tensor:
    """Find in each row the index at which the running sum passes that fraction of the whole."""
    running = weights.double().cumsum(1)
    targets = running.new_tensor(fractions)[:, None] * running[:, -1:]
    return torch.searchsorted(running, targets, right=True)
