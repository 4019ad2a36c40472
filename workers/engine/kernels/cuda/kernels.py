"""The Triton kernels behind the Kernels interface. Matrix products are left to cuBLAS."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import triton
from torch import Tensor
from torch.nn import functional

from tokenspool.workers.engine.batch import StepBatch
from tokenspool.workers.engine.kernels.cuda import attention, pointwise, store
from tokenspool.workers.engine.kernels.cuda.graphs import DecodeGraphs, Recorder, Works
from tokenspool.workers.engine.kernels.cuda.layout import Work, lay_out
from tokenspool.workers.engine.kernels.cuda.pointwise import Change
from tokenspool.workers.engine.kernels.cuda.sample import sample
from tokenspool.workers.engine.kernels.interface import (
    Activation,
    Attention,
    DecoderLayer,
    DecoderLayers,
    KvLayer,
    KvShape,
    Mlp,
    Rope,
)
from tokenspool.workers.engine.kernels.sampling import SamplingParams
from tokenspool.workers.engine.kernels.transfer import upload
from tokenspool.workers.engine.pages import PAGE_TOKENS


def is_interpreted() -> bool:
    """Tell whether TRITON_INTERPRET was set, so that the kernels run on a CPU, in numpy."""
    return not isinstance(pointwise.gate_kernel, triton.JITFunction)


@dataclass(frozen=True)
class TritonLinear:
    weight: Tensor
    bias: Tensor | None
    activation: Activation

    def __call__(self, x: Tensor) -> Tensor:
        out = functional.linear(x, self.weight, self.bias)
        if not self.activation:
            return out
        with _current(x.device):
            return pointwise.gate(out, self.activation)

    def rows(self, indices: Tensor) -> Tensor:
        return functional.embedding(indices, self.weight)


class TritonKvLayer:
    def __init__(self, shape: KvShape, pages: int, dtype: torch.dtype, device: torch.device):
        self.pages = pages
        slots = (pages * PAGE_TOKENS, shape.kv_heads)
        self.keys = torch.empty(*slots, shape.key_size, dtype=dtype, device=device)
        self.values = torch.empty(*slots, shape.value_size, dtype=dtype, device=device)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, batch: StepBatch, options: Attention
    ) -> Tensor:
        queries = q.to(self.keys.dtype).contiguous()
        work = self.work(batch, options)
        with _current(q.device):
            store.store(k, v, self.keys, self.values, work.slots)
            return attention.attend(queries, self.keys, self.values, work, options).to(q.dtype)

    def work(self, batch: StepBatch, options: Attention) -> Work:
        rows = attention.tile_rows(self.keys, self.values, options.heads)
        device = self.keys.device

        def derive() -> Work:
            extent, words = lay_out(batch, rows)
            return extent.view(upload(words, device))

        return batch.once(("triton", rows, device), derive)


class TritonKernels:
    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        recorder: Callable[[torch.device], Recorder] | None = None,
    ):
        """Bind to a device. With a recorder, fused decode steps are replayed from graphs."""
        self.name = "triton with graphs" if recorder else "triton"
        self.device = device
        self.dtype = self.activation_dtype = dtype
        self._recorder = recorder

    def linear(
        self, weight: Tensor, bias: Tensor | None, activation: Activation = Activation.NONE
    ) -> TritonLinear:
        bias = None if bias is None else bias.to(self.device, self.dtype)
        return TritonLinear(weight.to(self.device, self.dtype), bias, activation)

    def kv_layer(self, shape: KvShape, pages: int) -> TritonKvLayer:
        return TritonKvLayer(shape, pages, self.dtype, self.device)

    def decoder_layers(
        self, rope: Rope, layers: Sequence[DecoderLayer], pool: Sequence[KvLayer], eps: float
    ) -> DecoderLayers:
        kvs, first, device = cast(Sequence[TritonKvLayer], pool), layers[0], self.device
        windows = sorted({layer.attention.window for layer in layers})

        def run_in_place(hidden: Tensor, works: Works, cos: Tensor, sin: Tensor) -> None:
            change = None
            for layer, kv in zip(layers, kvs, strict=True):
                qkv = layer.qkv(pointwise.add_and_norm(hidden, change, layer.attention_norm, eps))
                pages, work = (kv.keys, kv.values), works[layer.attention.window]
                q = store.rotate_and_store(qkv, *pages, work.slots, (cos, sin), layer, eps)
                mixed = attention.attend(q, *pages, work, layer.attention).flatten(1)
                scale = layer.residual_scale
                change = Change(layer.output(mixed), layer.attention_output_norm, scale)
                normed = pointwise.add_and_norm(hidden, change, layer.mlp_norm, eps)
                mlp = cast(Mlp, layer.mlp)
                change = Change(mlp.down(mlp.gate_up(normed)), layer.mlp_output_norm, scale)
                if layer.tap:
                    pointwise.add(hidden, change, eps)
                    layer.tap.exchange(hidden)
                    change = None
            if change:
                pointwise.add(hidden, change, eps)

        graphs = None
        if self._recorder:
            # Each sequence in a step has a page of its own, so a small pool needs few sizes.
            most = min(kv.pages for kv in kvs)
            like = torch.empty_like(first.attention_norm, dtype=self.dtype)
            shape = (like, max(layer.rope.stop for layer in layers), most, windows)
            with _current(device):
                graphs = DecodeGraphs(run_in_place, self._recorder(device), *shape)

        def run(hidden: Tensor, batch: StepBatch) -> Tensor:
            cos, sin = rope.to(device).at(upload(batch.positions, device))
            with _current(device):
                out = graphs.run(hidden, batch, cos, sin) if graphs else None
                if out is None:
                    out = hidden.clone()
                    works = {w: kvs[0].work(batch.for_window(w), first.attention) for w in windows}
                    run_in_place(out, works, cos.contiguous(), sin.contiguous())
                return out

        return run

    def sample(self, logits: Tensor, params: Sequence[SamplingParams]) -> list[int]:
        return self.sample_async(logits, params).tolist()

    def sample_async(self, logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
        with _current(self.device):
            return sample(logits, params)


def _current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make `device` current, since Triton launches there wherever its arguments lie."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
