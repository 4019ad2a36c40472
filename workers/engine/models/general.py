"""Any other decoder: the transformers model itself, with our attention and linear layers in it."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import count, cycle
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.kernels.interface import (
    Attention,
    Kernels,
    KvLayer,
    KvShape,
    Linear,
    Tap,
)
from tokenspool.workers.engine.models.config import layer_window
from tokenspool.workers.engine.models.linears import pack_linear, unmap_checkpoint, watching_linears
from tokenspool.workers.engine.models.states import watching_states

ATTENTION_NAME = "tokenspool"

# (layer, q, k, v, options) to the attention's output
Attend = Callable[[int, Tensor, Tensor, Tensor, Attention], Tensor]


class GeneralModel:
    name = "transformers"

    def __init__(self, source: Any, kernels: Kernels, by_layer: Sequence[Kernels] = ()):
        """Put our attention into `source`, which is on its devices already.

        `by_layer` has each layer's kernels, where the model is spread over devices.
        """
        self.kernels = kernels
        self._source = source
        self._config = source.config.get_text_config()
        self._pool: list[KvLayer] = []
        self._widest_window = sys.maxsize
        transformers.AttentionInterface.register(ATTENTION_NAME, _attention)
        source.set_attn_implementation(ATTENTION_NAME)
        self.kv_shapes: list[KvShape] = []
        self._probe()
        self._by_layer = by_layer or [kernels] * len(self.kv_shapes)
        if kernels.device.type == "cpu":
            self._pack_linears()

    def allocate(self, pages: int, window_pages: int | None = None) -> None:
        self._pool = []  # there may be no room for both
        for kernels, shape in zip(self._by_layer, self.kv_shapes, strict=True):
            self._pool.append(kernels.kv_layer(shape, shape.pages(pages, window_pages)))

    def forward(self, batch: StepBatch) -> Tensor:
        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, options: Attention) -> Tensor:
            return self._pool[layer].attend(q, k, v, batch.for_window(options.window), options)

        return self._run(batch, attend)

    @contextlib.contextmanager
    def tapped(self, taps: Sequence[Tap], window: int) -> Iterator[None]:
        turns, self._widest_window = cycle(taps), window
        try:
            with watching_states(self._source, lambda state: next(turns).exchange(state[0])):
                yield
        finally:
            self._widest_window = sys.maxsize

    def _run(self, batch: StepBatch, attend: Attend) -> Tensor:
        layers = count()

        def step(q: Tensor, k: Tensor, v: Tensor, given: dict[str, Any]) -> Tensor:
            layer = next(layers)
            # Some models put their window only in the mask, which we are not given.
            window = given.get("sliding_window", layer_window(self._config, layer))
            options = Attention(
                heads=q.shape[1],
                scale=given.get("scaling") or q.shape[2] ** -0.5,
                window=min(window or 0, self._widest_window),
                softcap=given.get("softcap") or 0.0,
                sinks=given.get("s_aux"),
            )
            return attend(layer, q, k, v, options)

        tokens, positions, logit_rows = batch.inputs(self.kernels.device)
        logits: Tensor = self._source(
            input_ids=tokens[None],
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=logit_rows,
            paged_step=step,
        ).logits
        return logits[0].float()

    def _probe(self) -> None:
        """Learn each layer's KV shape from one token. It also shows which linears are called."""

        def record(layer: int, q: Tensor, k: Tensor, v: Tensor, options: Attention) -> Tensor:
            self.kv_shapes.append(KvShape(k.shape[1], k.shape[2], v.shape[2], options.window))
            return q.new_zeros(*q.shape[:2], v.shape[2])

        with watching_linears(self._source) as self._called:
            self._run(StepBatch([Chunk([0], 0, [0], wants_logits=True)]), record)

    def _pack_linears(self) -> None:
        embedding = self._source.get_input_embeddings()
        for layer in self._called:
            is_tied = layer.weight is embedding.weight
            packed = pack_linear(layer, self.kernels)
            if is_tied:
                _look_up_in(packed, embedding)
        unmap_checkpoint(self._source)


def _look_up_in(head: Linear, embedding: Any) -> None:
    """Make a tied embedding read the packed head. Its own forward still runs: some scale it."""

    def gather(module: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
        tokens = inputs[0]
        module.weight = head.rows(tokens.flatten())
        return (torch.arange(tokens.numel()).view(tokens.shape),)

    empty = embedding.weight.new_empty(0)
    del embedding.weight
    embedding.weight, embedding.padding_idx = empty, None
    embedding.register_forward_pre_hook(gather)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **given: Any
) -> tuple[Tensor, None]:
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    return given["paged_step"](q, k, v, given)[None], None
