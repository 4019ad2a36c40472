"""The Triton kernels behind the Kernels interface."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import cast

import torch
import triton
from torch import Tensor
from torch.nn import functional

from tokenspool.workers.engine.batch import StepBatch
from tokenspool.workers.engine.kernels.cuda import attention, pointwise, store
from tokenspool.workers.engine.kernels.cuda.experts import StackedExperts, run_mixture, run_mlp
from tokenspool.workers.engine.kernels.cuda.graphs import Graphs, Recorder
from tokenspool.workers.engine.kernels.cuda.layout import Work, lay_out
from tokenspool.workers.engine.kernels.cuda.linear import TritonLinear, current
from tokenspool.workers.engine.kernels.cuda.pointwise import Change
from tokenspool.workers.engine.kernels.cuda.products import Matrix, Products, padded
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
    return not isinstance(pointwise.activate_kernel, triton.JITFunction)


class TritonKvLayer:
    def __init__(self, shape: KvShape, pages: int, dtype: torch.dtype, device: torch.device):
        slots = (pages * PAGE_TOKENS, shape.kv_heads)
        empty = partial(torch.empty, *slots, dtype=dtype, device=device)
        self.keys, self.values = empty(shape.key_size), empty(shape.value_size)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, batch: StepBatch, options: Attention
    ) -> Tensor:
        work = Work.of(self.layout(batch, options), padded(len(q)))
        with current(q.device):
            store.store(k, v, self.keys, self.values, work.slots)
            queries = q.to(self.keys.dtype).contiguous()
            return attention.attend(queries, self.keys, self.values, work, options).to(q.dtype)

    def layout(self, batch: StepBatch, options: Attention) -> Tensor:
        tiling = attention.choose_tiles(self.keys, self.values, options.heads).tiling
        key = (options.window, tiling, padded(len(batch.columns.slots)))
        words = batch.once(key, lambda: torch.from_numpy(lay_out(batch, *key)))
        return batch.once((key, self.keys.device), lambda: upload(words, self.keys.device))


class TritonKernels:
    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        recorder: Callable[[torch.device], Recorder] | None = None,
    ):
        """Bind to a device. With a recorder, a fused model's layers are replayed from graphs."""
        self.name = "triton with graphs" if recorder else "triton"
        self.device = device
        self.dtype = self.activation_dtype = dtype
        self.products = Products(device, dtype)
        self._recorder = recorder

    def linear(
        self, weight: Tensor, bias: Tensor | None, activation: Activation = Activation.NONE
    ) -> TritonLinear:
        return self._linear(weight.to(self.device, self.dtype), None, bias, activation)

    def fp8_linear(
        self,
        codes: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        activation: Activation = Activation.NONE,
    ) -> TritonLinear:
        scales = scales.to(self.device, torch.float32).flatten().contiguous()
        return self._linear(codes.to(self.device), scales, bias, activation)

    def _linear(
        self, weight: Tensor, scales: Tensor | None, bias: Tensor | None, activation: Activation
    ) -> TritonLinear:
        bias = None if bias is None else bias.to(self.device, self.dtype).contiguous()
        return TritonLinear(Matrix(weight.contiguous(), scales, bias), activation, self.products)

    def allow_cublas(self, is_allowed: bool) -> None:
        Products.may_use_cublas = is_allowed

    def stack(self, experts: Sequence[Mlp]) -> StackedExperts:
        return StackedExperts(experts)

    def kv_layer(self, shape: KvShape, pages: int) -> TritonKvLayer:
        return TritonKvLayer(shape, pages, self.dtype, self.device)

    def decoder_layers(
        self, rope: Rope, layers: Sequence[DecoderLayer], pool: Sequence[KvLayer], eps: float
    ) -> DecoderLayers:
        kvs, device = cast(Sequence[TritonKvLayer], pool), self.device
        # A layout depends on the window, and the layers of each may have their own pages.
        kinds = {layer.attention.window: layer.attention for layer in layers}
        run_in_place = partial(_run_layers, rope.to(device), layers, kvs, eps)
        graphs = None
        if self._recorder:
            like = torch.empty_like(layers[0].attention_norm, dtype=self.dtype)
            graphs = Graphs(run_in_place, self._recorder(device), like, list(kinds))

        def run(hidden: Tensor, batch: StepBatch) -> Tensor:
            rows = len(batch.columns.slots)
            hidden, size = hidden[:rows], padded(rows)
            with current(device):
                layouts = {w: kvs[0].layout(batch.for_window(w), kinds[w]) for w in kinds}
                out = graphs.run(hidden, layouts, size) if graphs else None
                if out is None:
                    out = functional.pad(hidden, (0, 0, 0, size - rows))
                    run_in_place(out, {w: Work.of(words, size) for w, words in layouts.items()})
                return out[:rows]

        return run

    def sample(self, logits: Tensor, params: Sequence[SamplingParams]) -> list[int]:
        return self.sample_async(logits, params).tolist()

    def sample_async(self, logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
        with current(self.device):
            return sample(logits, params)


def _run_layers(
    rope: Rope,
    layers: Sequence[DecoderLayer],
    pool: Sequence[TritonKvLayer],
    eps: float,
    hidden: Tensor,
    works: Mapping[int, Work],
) -> None:
    angles, change = rope.at(next(iter(works.values())).rope_positions), None
    for layer, kv in zip(layers, pool, strict=True):
        qkv, output = cast(TritonLinear, layer.qkv), cast(TritonLinear, layer.output)
        work, scale = works[layer.attention.window], layer.residual_scale
        normed = pointwise.add_and_norm(hidden, change, layer.attention_norm, eps, qkv.takes)
        pages = (kv.keys, kv.values, work.slots)
        q = store.rotate_and_store(qkv.multiply(normed), *pages, angles, layer, eps)
        mixed = output.take(
            attention.attend(q, kv.keys, kv.values, work, layer.attention).flatten(1)
        )
        change = Change(output.multiply(mixed), layer.attention_output_norm, scale)
        norm = partial(pointwise.add_and_norm, hidden, change, layer.mlp_norm, eps)
        if isinstance(layer.mlp, Mlp):
            product = run_mlp(layer.mlp, norm(cast(TritonLinear, layer.mlp.gate_up).takes))
        else:
            product = run_mixture(layer.mlp, norm(hidden.dtype).values, work.slots)
        change = Change(product, layer.mlp_output_norm, scale)
        if layer.tap:
            pointwise.add(hidden, change, eps)
            layer.tap.exchange(hidden[: len(layer.tap.made)])
            change = None
    if change:
        pointwise.add(hidden, change, eps)
