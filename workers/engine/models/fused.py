"""The Llama family's forward pass, with merged QKV and gate/up and all layers in one call."""

from typing import Any

import torch
from torch import Tensor

from workers.engine.batch import Batch
from workers.engine.kernels.interface import (
    Attention,
    Kernels,
    KvShape,
    Linear,
    LlamaLayer,
    LlamaLayers,
    rms_norm,
)
from workers.engine.models.config import layer_window

FAMILY = {"llama", "mistral", "qwen2", "qwen3"}


def can_fuse(config: Any) -> bool:
    return config.model_type in FAMILY and config.hidden_act == "silu"


class FusedModel:
    name = "fused"
    _run_layers: LlamaLayers

    def __init__(self, source: Any, kernels: Kernels):
        """Takes the weights out of the transformers model layer by layer, and leaves it empty."""
        self.kernels = kernels
        decoder, config = source.model, source.config
        self._eps: float = config.rms_norm_eps
        self._frequencies = decoder.rotary_emb.inv_freq.to(kernels.device, torch.float32, copy=True)
        self._rope_scale: float = decoder.rotary_emb.attention_scaling
        self._norm = self._vector(decoder.norm)
        self._head = self._embedding = self._merge(source.lm_head)
        if source.lm_head.weight is not decoder.embed_tokens.weight:
            self._embedding = kernels.linear(decoder.embed_tokens.weight, None)
        source.lm_head = decoder.embed_tokens = None
        self._layers = [
            self._convert(decoder.layers.pop(0), config, index)
            for index in range(config.num_hidden_layers)
        ]
        self.kv_shapes = [layer.shape for layer in self._layers]

    def allocate(self, pages: int) -> None:
        pool = [self.kernels.kv_layer(shape, pages) for shape in self.kv_shapes]
        self._run_layers = self.kernels.llama_layers(self._layers, pool, self._eps)

    def forward(self, batch: Batch) -> Tensor:
        device = self.kernels.device
        angles = batch.positions.to(device)[:, None] * self._frequencies
        cos, sin = angles.cos() * self._rope_scale, angles.sin() * self._rope_scale
        hidden = self._run_layers(self._embedding.rows(batch.tokens.to(device)), batch, cos, sin)
        last = hidden[batch.logit_rows.to(device)]
        return self._head(rms_norm(last, self._norm, self._eps)).float()

    def _convert(self, layer: Any, config: Any, index: int) -> LlamaLayer:
        attention, mlp = layer.self_attn, layer.mlp
        size, has_norms = attention.head_dim, hasattr(attention, "q_norm")
        window = 0 if config.model_type == "llama" else layer_window(config, index)
        return LlamaLayer(
            qkv=self._merge(attention.q_proj, attention.k_proj, attention.v_proj),
            output=self._merge(attention.o_proj),
            gate_up=self._merge(mlp.gate_proj, mlp.up_proj, gated=True),
            down=self._merge(mlp.down_proj),
            attention_norm=self._vector(layer.input_layernorm),
            mlp_norm=self._vector(layer.post_attention_layernorm),
            query_norm=self._vector(attention.q_norm) if has_norms else None,
            key_norm=self._vector(attention.k_norm) if has_norms else None,
            shape=KvShape(config.num_key_value_heads, size, size),
            attention=Attention(config.num_attention_heads, attention.scaling, window),
        )

    def _merge(self, *parts: Any, gated: bool = False) -> Linear:
        weight = torch.cat([part.weight for part in parts]) if parts[1:] else parts[0].weight
        bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        return self.kernels.linear(weight, bias, gated)

    def _vector(self, norm: Any) -> Tensor:
        weight: Tensor = norm.weight
        return weight.to(self.kernels.device, self.kernels.activation_dtype, copy=True)
