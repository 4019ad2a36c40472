"""Kernels in C for the CPU. Weights and KV keep their type; activations are float32."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import byref
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from tokenspool.workers.engine.batch import ImageRows, StepBatch
from tokenspool.workers.engine.kernels.cpu import structs
from tokenspool.workers.engine.kernels.cpu.build import InstructionSet
from tokenspool.workers.engine.kernels.cpu.linear import (
    NativeLinear,
    dense_linear,
    quantized_linear,
)
from tokenspool.workers.engine.kernels.cpu.memory import Arena, address, check, floats, own_memory
from tokenspool.workers.engine.kernels.interface import (
    Activation,
    Attention,
    DecoderEnds,
    DecoderLayer,
    KvLayer,
    KvShape,
    Linear,
    Mixture,
    Mlp,
    Tap,
)
from tokenspool.workers.engine.kernels.sampling import SamplingParams, keep_top
from tokenspool.workers.engine.quantization.weight import QuantizedWeight

NATIVE_DTYPES = (torch.bfloat16, torch.float32)


class NativeKvLayer:
    def __init__(self, library: ctypes.CDLL, shape: KvShape, pages: int, bf16: bool):
        self._library = library
        self.struct = structs.KvLayer(None, shape.kv_heads, shape.key_size, shape.value_size, bf16)
        self._words = own_memory(pages * library.page_words(byref(self.struct)))
        self.struct.pool = self._words.data_ptr()

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, batch: StepBatch, options: Attention
    ) -> Tensor:
        out = torch.empty(*q.shape[:2], v.shape[2], dtype=torch.float32)
        tensors = [floats(q), floats(k), floats(v), out]
        sinks = _sinks(options)
        described = (self.struct, _attention_struct(options, sinks), batch_struct(batch))
        check(self._library.attention(*map(byref, described), *map(address, tensors)))
        return out.to(q.dtype)


class NativeKernels:
    device = torch.device("cpu")
    activation_dtype = torch.float32

    def __init__(self, instructions: InstructionSet, dtype: torch.dtype, threads: int, cache: Path):
        self.name = f"native {instructions.name}"
        self.dtype = dtype
        self.library = structs.open_library(instructions, threads, cache)
        self._arena = Arena()

    def linear(
        self, weight: Tensor, bias: Tensor | None, activation: Activation = Activation.NONE
    ) -> NativeLinear:
        return dense_linear(self.library, self._arena, weight.to(self.dtype), bias, activation)

    def quantized_linear(
        self,
        parts: Sequence[QuantizedWeight],
        bias: Tensor | None,
        activation: Activation = Activation.NONE,
    ) -> NativeLinear:
        return quantized_linear(self.library, self._arena, parts, bias, activation, self.dtype)

    def kv_layer(self, shape: KvShape, pages: int) -> NativeKvLayer:
        return NativeKvLayer(self.library, shape, pages, self.dtype == torch.bfloat16)

    def decoder(
        self, ends: DecoderEnds, layers: Sequence[DecoderLayer], pool: Sequence[KvLayer], eps: float
    ) -> Callable[[StepBatch], Tensor]:
        sinks = [_sinks(layer.attention) for layer in layers]
        described = (structs.DecoderLayer * len(layers))(*map(_layer_struct, layers, pool, sinks))
        table, head = _linear_struct(ends.embedding), _linear_struct(ends.head)
        vectors = map(address, (ends.norm, *ends.rope))
        counts = (len(layers), len(ends.rope.frequencies))
        numbers = (ends.embedding_scale, ends.logit_scale, ends.logit_softcap, eps)
        addresses = (ctypes.addressof(described), *vectors)
        model = structs.Decoder(table, head, *addresses, *counts, *numbers, _tap_struct(ends.tap))
        window = max(layer.attention.window for layer in layers)

        # `owners` keeps alive the memory that `model` points into.
        def run(
            batch: StepBatch, owners: object = (ends, layers, pool, described, sinks)
        ) -> Tensor:
            tokens, wanted = batch.known_tokens(), batch.columns.logit_rows
            inputs = (tokens, batch.columns.positions, wanted)
            if min(tokens) < 0 or max(tokens) >= table.outputs:
                raise IndexError(f"a token is outside the vocabulary of {table.outputs}")
            logits = torch.empty(count := len(wanted), head.outputs, dtype=torch.float32)
            batches = (batch_struct(batch), batch_struct(batch.for_window(window)))
            call = (byref(model), *map(byref, batches), *[each.buffer_info()[0] for each in inputs])
            check(self.library.decoder(*call, count, logits.data_ptr()))
            return logits

        return run

    def sample(self, logits: Tensor, params: Sequence[SamplingParams]) -> list[int]:
        logits, described = floats(keep_top(logits, params)), b"".join(params)
        tokens = (ctypes.c_int64 * len(params))()
        check(self.library.sample(logits.data_ptr(), *logits.shape, described, tokens))
        return list(tokens)


def _layer_struct(layer: DecoderLayer, kv: KvLayer, sinks: Tensor | None) -> structs.DecoderLayer:
    linears = map(_linear_struct, (layer.qkv, layer.output))
    if isinstance(layer.mlp, Mixture):
        mlps = structs.Mlp(), _mixture_struct(layer.mlp)
    else:
        mlps = _mlp_struct(layer.mlp), structs.Mixture()
    head_norms = [layer.query_norm, layer.key_norm]
    norms = [layer.attention_norm, layer.mlp_norm, *head_norms]
    norms += [layer.attention_output_norm, layer.mlp_output_norm]
    attention = cast(NativeKvLayer, kv).struct, _attention_struct(layer.attention, sinks)
    sizes = [0 if norm is None else len(norm) for norm in head_norms]
    numbers = (*sizes, layer.rope.start, len(layer.rope), layer.residual_scale)
    tap = _tap_struct(layer.tap)
    return structs.DecoderLayer(*linears, *mlps, *map(address, norms), *attention, *numbers, tap)


def _mixture_struct(mixture: Mixture) -> structs.Mixture:
    router, gate = _linear_struct(mixture.router), _linear_struct(mixture.shared_gate)
    if not 0 < mixture.chosen <= len(mixture.experts) == router.outputs:
        raise ValueError(
            f"a router with {router.outputs} outputs cannot choose {mixture.chosen}"
            f" of {len(mixture.experts)} experts"
        )
    mlps = [_mlp_struct(mlp) for mlp in (*mixture.experts, mixture.shared) if mlp]
    experts = (structs.Mlp * len(mlps))(*mlps)  # A structure keeps alive the arrays in its fields.
    flags = mixture.renormalizes, mixture.shared is not None
    return structs.Mixture(router, gate, experts, mixture.chosen, *flags)


def _mlp_struct(mlp: Mlp) -> structs.Mlp:
    return structs.Mlp(*map(_linear_struct, mlp))


def _linear_struct(linear: Linear | None) -> structs.Linear:
    return structs.Linear() if linear is None else cast(NativeLinear, linear).struct


def _sinks(options: Attention) -> Tensor | None:
    return None if options.sinks is None else floats(options.sinks)


def _tap_struct(tap: Tap | None) -> structs.Tap:
    return structs.Tap(*map(address, tap or ()))


def _attention_struct(options: Attention, sinks: Tensor | None) -> structs.Attention:
    return structs.Attention(
        options.heads, options.window, options.scale, options.softcap, address(sinks)
    )


def batch_struct(batch: StepBatch) -> structs.Batch:
    """Describe a batch, which must outlive the description."""
    spans, slots = batch.span_words, batch.columns.slots
    addresses = [each.buffer_info()[0] for each in (spans, batch.pages, slots)]
    if images := batch.images:
        by_row = [images.horizons.ctypes.data, images.rope_positions.ctypes.data]
        rows, states = batch.once("embeddings", lambda: _embeddings(images))
        given = [address(rows), address(states), len(rows)]
        return structs.Batch(*addresses, len(spans) // 4, len(slots), *by_row, *given)
    return structs.Batch(*addresses, len(spans) // 4, len(slots))


def _embeddings(images: ImageRows) -> tuple[Tensor, Tensor]:
    rows, states = images.embeddings() if images.parts else (torch.empty(0), torch.empty(0))
    return rows, floats(states)
