"""BERT and its like on the native kernels: one call a layer, and no row for padding."""

from ctypes import byref
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from tokenspool.workers.engine.batch import Chunk, ImageRows, StepBatch
from tokenspool.workers.engine.kernels.cpu import structs
from tokenspool.workers.engine.kernels.cpu.kernels import NativeKernels, batch_struct
from tokenspool.workers.engine.kernels.cpu.linear import NativeLinear
from tokenspool.workers.engine.kernels.cpu.memory import address, check
from tokenspool.workers.engine.kernels.interface import KvShape
from tokenspool.workers.engine.pages import pages_for

FAMILIES = ("bert", "camembert", "roberta", "xlm-roberta")


def is_bert(config: Any) -> bool:
    return config.model_type in FAMILIES and config.hidden_act == "gelu" and not config.is_decoder


class NativeBert:
    """It takes the place of a base model's `forward`, and keeps its embeddings and pooler."""

    def __init__(self, model: Any, kernels: NativeKernels):
        """Pack the model's layers, and take them out of it."""
        self._model, self._kernels, config = model, kernels, model.config
        size = config.hidden_size // config.num_attention_heads
        self._shape = KvShape(config.num_attention_heads, size, size)
        self._kv, self._pages = kernels.kv_layer(self._shape, 1), 1
        self._owners: list[object] = []  # of the memory that the layers point into
        self._layers = [self._pack(layer) for layer in model.encoder.layer]
        del model.encoder

    def __call__(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Any = None, **_: Any
    ) -> Any:
        model, is_token = self._model, attention_mask.bool()
        states = model.embeddings(input_ids=input_ids, token_type_ids=token_type_ids)
        hidden, batch = states[is_token], self._batch(is_token.sum(1).tolist())
        rest = byref(batch_struct(batch)), model.config.layer_norm_eps, address(hidden)
        for layer in self._layers:
            layer.parts.kv = self._kv.struct  # No layer needs the keys of the one before.
            check(self._kernels.library.bert_layer(byref(layer), *rest))
        states[is_token] = hidden
        pooled = model.pooler and model.pooler(states)
        return BaseModelOutputWithPoolingAndCrossAttentions(states, pooled)

    def _batch(self, lengths: list[int]) -> StepBatch:
        """Give each text pages of its own, and let its tokens see all of it, as an image's do."""
        chunks, pages = [], range(0)
        for length in lengths:
            pages = range(pages.stop, pages.stop + pages_for(length))
            chunks.append(Chunk([0] * length, 0, pages, False))
        if pages.stop > self._pages:
            self._kv, self._pages = self._kernels.kv_layer(self._shape, pages.stop), pages.stop
        batch = StepBatch(chunks)
        batch.images = ImageRows.of_text(np.repeat(lengths, lengths) - 1)
        return batch

    def _pack(self, layer: Any) -> structs.BertLayer:
        own, output, shape = layer.attention.self, layer.attention.output, self._shape
        linears = [self._joined(own.query, own.key, own.value)]
        linears += [self._joined(each.dense) for each in (output, layer.intermediate, layer.output)]
        norms = output.LayerNorm, layer.output.LayerNorm
        weights, biases = [n.weight.clone() for n in norms], [n.bias.clone() for n in norms]
        self._owners += linears, weights, biases
        qkv, out, up, down = (each.struct for each in linears)
        parts = structs.DecoderLayer(qkv, out, structs.Mlp(up, down))
        parts.attention = structs.Attention(shape.kv_heads, 0, shape.key_size**-0.5)
        parts.attention_output_norm, parts.mlp_output_norm = map(address, weights)
        return structs.BertLayer(parts, *map(address, biases))

    def _joined(self, *layers: Any) -> NativeLinear:
        weight = torch.cat([each.weight for each in layers])
        return self._kernels.linear(weight, torch.cat([each.bias for each in layers]))
