"""Kernels in plain torch: the reference for the others, and the ones that run on any device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tokenspool.workers.engine.batch import StepBatch
from tokenspool.workers.engine.kernels.interface import (
    Activation,
    DecoderLayer,
    DecoderLayers,
    KvLayer,
    KvShape,
    Mixture,
    Mlp,
    Rope,
    rms_norm,
)
from tokenspool.workers.engine.kernels.plain_attention import PlainKvLayer
from tokenspool.workers.engine.kernels.sampling import SamplingParams, sample
from tokenspool.workers.engine.quantization.fp8 import Fp8Rows, to_fp8
from tokenspool.workers.engine.quantization.weight import QuantizedWeight


@dataclass(frozen=True)
class PlainLinear:
    weight: Tensor
    bias: Tensor | None
    activation: Activation

    def __call__(self, x: Tensor) -> Tensor:
        out = functional.linear(x, self.weight, self.bias)
        return activate(out, self.activation)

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
        return activate(out, self.activation)

    def rows(self, indices: Tensor) -> Tensor:
        return self.parts[0].rows(indices).to(self.dtype)


@dataclass(frozen=True)
class PlainFp8Linear:
    """Rounds each row of inputs to FP8 as a GPU's kernels do, and multiplies in float32."""

    weight: Fp8Rows
    bias: Tensor | None
    activation: Activation
    dtype: torch.dtype

    def __call__(self, x: Tensor) -> Tensor:
        out = self.weight.multiply(to_fp8(x).floats())
        out = out if self.bias is None else out + self.bias
        return activate(out.to(x.dtype), self.activation)

    def rows(self, indices: Tensor) -> Tensor:
        return Fp8Rows(*(each[indices] for each in self.weight)).floats().to(self.dtype)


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

    def fp8_linear(
        self,
        codes: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        activation: Activation = Activation.NONE,
    ) -> PlainFp8Linear:
        bias = None if bias is None else bias.to(self.device, torch.float32, copy=True)
        weight = Fp8Rows(codes.to(self.device, copy=self.device.type == "cpu"), scales)
        return PlainFp8Linear(weight.to(self.device), bias, activation, self.dtype)

    def kv_layer(self, shape: KvShape, pages: int) -> PlainKvLayer:
        return PlainKvLayer(shape, pages, self.dtype, self.device)

    def decoder_layers(
        self, rope: Rope, layers: Sequence[DecoderLayer], pool: Sequence[KvLayer], eps: float
    ) -> DecoderLayers:
        rope = rope.to(self.device)

        def add(hidden: Tensor, change: Tensor, norm: Tensor | None, scale: float) -> Tensor:
            return hidden.add(change if norm is None else rms_norm(change, norm, eps), alpha=scale)

        def run(hidden: Tensor, batch: StepBatch) -> Tensor:
            cos, sin = rope.at(batch.rope_positions.to(self.device))
            for layer, kv in zip(layers, pool, strict=True):
                qkv = layer.qkv(rms_norm(hidden, layer.attention_norm, eps))
                heads = [layer.attention.heads, layer.shape.kv_heads, layer.shape.kv_heads]
                q, k, v = qkv.unflatten(1, (-1, layer.shape.key_size)).split(heads, dim=1)
                if layer.query_norm is not None and layer.key_norm is not None:
                    q, k = _head_norm(q, layer.query_norm, eps), _head_norm(k, layer.key_norm, eps)
                angles = [each[:, None, layer.rope.start : layer.rope.stop] for each in (cos, sin)]
                q, k = _rotate(q, *angles), _rotate(k, *angles)
                mixed = kv.attend(
                    q, k, v, batch.for_window(layer.attention.window), layer.attention
                )
                change = layer.output(mixed.flatten(1))
                hidden = add(hidden, change, layer.attention_output_norm, layer.residual_scale)
                change = run_mlp(layer.mlp, rms_norm(hidden, layer.mlp_norm, eps))
                hidden = add(hidden, change, layer.mlp_output_norm, layer.residual_scale)
                if layer.tap:
                    layer.tap.exchange(hidden)
            return hidden

        return run

    def sample(self, logits: Tensor, params: Sequence[SamplingParams]) -> list[int]:
        return sample(logits, params)


def run_mlp(mlp: Mlp | Mixture, x: Tensor) -> Tensor:
    if isinstance(mlp, Mlp):
        return mlp.down(mlp.gate_up(x))
    logits = mlp.router(x).float()
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : mlp.chosen]
    weights = logits.softmax(1).gather(1, chosen)
    if mlp.renormalizes:
        weights /= weights.sum(1, keepdim=True)
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        rows, places = (chosen == expert).nonzero().unbind(1)
        out[rows] += weights[rows, places, None] * run_mlp(mlp.experts[expert], x[rows])
    if mlp.shared:
        weight = mlp.shared_gate(x).float().sigmoid() if mlp.shared_gate else 1.0
        out += weight * run_mlp(mlp.shared, x)
    return out.to(x.dtype)


def _head_norm(heads: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(heads.reshape(len(heads), -1, len(weight)), weight, eps).view(heads.shape)


def activate(out: Tensor, activation: Activation) -> Tensor:
    if not activation:
        return out
    gate, up = out.chunk(2, dim=-1)
    if activation == Activation.CLAMPED_SILU:
        gate = gate.clamp(max=7)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)
    if activation == Activation.GELU_TANH:
        return functional.gelu(gate, approximate="tanh") * up
    return functional.silu(gate) * up


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)
