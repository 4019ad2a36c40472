"""The forward pass of the known families, with merged projections and all layers in one call."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, cast

import torch
from torch import Tensor

from tokenspool.workers.engine.batch import ROPE_AXES, StepBatch
from tokenspool.workers.engine.kernels.interface import (
    Activation,
    Attention,
    DecoderEnds,
    DecoderLayer,
    DecoderLayers,
    Kernels,
    KvShape,
    Linear,
    Mixture,
    Mlp,
    Rope,
    RunsDecoderLayers,
    RunsFp8,
    RunsQuantized,
    RunsWholeDecoder,
    StacksExperts,
    Tap,
    rms_norm,
)
from tokenspool.workers.engine.kernels.transfer import upload
from tokenspool.workers.engine.memory.devices import return_free_blocks
from tokenspool.workers.engine.memory.mapped import page_releaser
from tokenspool.workers.engine.models.config import layer_window
from tokenspool.workers.engine.models.experts import find
from tokenspool.workers.engine.models.families import ACTIVATIONS, Family, MlpNames, family_of
from tokenspool.workers.engine.quantization.fp8 import Fp8Weight, joined
from tokenspool.workers.engine.quantization.modules import Weight, floats_of, shape_of
from tokenspool.workers.engine.quantization.weight import QuantizedWeight


def can_fuse(config: Any) -> bool:
    return family_of(config) is not None


class FusedModel:
    name = "fused"

    def __init__(self, source: Any, kernels: Kernels, by_layer: Sequence[Kernels] = ()):
        """Take the weights out of the transformers model layer by layer, leaving it empty.

        `by_layer` has each layer's kernels, where the model is spread over devices.
        """
        self.kernels = kernels
        decoder, config = source.model, source.config
        self._eps: float = config.rms_norm_eps
        family = cast(Family, family_of(config))
        rope, ropes = _rope_tables(decoder.rotary_emb, config, family)
        head = embedding = _merge(kernels, source.lm_head)
        if source.lm_head.weight is not decoder.embed_tokens.weight:
            embedding = _merge(kernels, decoder.embed_tokens)
        self._ends = DecoderEnds(
            embedding=embedding,
            rope=rope,
            norm=_vector(kernels, decoder.norm, family),
            head=head,
            embedding_scale=family.embedding_scale,
            logit_scale=family.logit_scale,
            logit_softcap=family.logit_softcap or 0.0,
        )
        source.lm_head = decoder.embed_tokens = None
        self._layers: list[tuple[Kernels, DecoderLayer]] = []
        for index, own in enumerate(by_layer or [kernels] * config.num_hidden_layers):
            window = layer_window(config, index) if family.has_windows else 0
            release = page_releaser(*decoder.layers[0].parameters())
            layer = _convert(own, decoder.layers.pop(0), config, family, window, ropes[index])
            release()
            self._layers.append((own, layer))
            # What a layer leaves behind is too small for the next merged weight, and would pile up.
            return_free_blocks()
        self.kv_shapes = [layer.shape for _, layer in self._layers]
        self._stages: list[tuple[torch.device, DecoderLayers]] = []
        self._whole: Callable[[StepBatch], Tensor] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave the pool out of a snapshot."""
        return vars(self) | {"_stages": [], "_whole": None}

    def allocate(self, pages: int, window_pages: int | None = None) -> None:
        # The old pool and its graphs go first: there may be no room for both.
        self._stages, self._whole = [], None
        for kernels, run in groupby(self._layers, key=lambda each: each[0]):
            layers = [layer for _, layer in run]
            pool = [
                kernels.kv_layer(each.shape, each.shape.pages(pages, window_pages))
                for each in layers
            ]
            if isinstance(kernels, RunsWholeDecoder):
                self._whole = kernels.decoder(self._ends, layers, pool, self._eps)
            else:
                build = cast(RunsDecoderLayers, kernels).decoder_layers
                stage = build(self._ends.rope, layers, pool, self._eps)
                self._stages.append((kernels.device, stage))

    def forward(self, batch: StepBatch) -> Tensor:
        if self._whole:
            return self._whole(batch)
        ends = self._ends
        tokens, _, logit_rows = batch.inputs(self.kernels.device)
        hidden = ends.embedding.rows(tokens)
        if ends.embedding_scale != 1:
            hidden *= ends.embedding_scale
        if batch.images and batch.images.parts:
            rows, states = (upload(each, hidden.device) for each in batch.images.embeddings())
            hidden[rows] = states.to(hidden.dtype)
        if ends.tap:
            ends.tap.exchange(hidden)
        for device, run_layers in self._stages:
            hidden = run_layers(hidden.to(device), batch)
        last = hidden.to(self.kernels.device)[logit_rows]
        logits = ends.head(rms_norm(last, ends.norm, self._eps)).float()
        if ends.logit_scale != 1:
            logits *= ends.logit_scale
        if ends.logit_softcap:
            logits.div_(ends.logit_softcap).tanh_().mul_(ends.logit_softcap)
        return logits

    @contextlib.contextmanager
    def tapped(self, taps: Sequence[Tap], window: int) -> Iterator[None]:
        ends, layers = self._ends, self._layers
        self._ends, self._layers = replace(ends, tap=taps[0]), []
        for (kernels, layer), tap in zip(layers, taps[1:], strict=True):
            attention = replace(layer.attention, window=min(layer.attention.window, window))
            self._layers.append((kernels, replace(layer, attention=attention, tap=tap)))
        try:
            yield
        finally:
            self._ends, self._layers, self._stages, self._whole = ends, layers, [], None


def _rope_tables(rotary: Any, config: Any, family: Family) -> tuple[Rope, list[range]]:
    """Return every kind of layer's frequencies end to end, their scales, and each layer's part."""
    prefixes = [""] * config.num_hidden_layers
    if family.rope_by_layer_type:
        prefixes = [f"{kind}_" for kind in config.layer_types]
    frequencies: list[float] = []
    scales: list[float] = []
    parts = {}
    for prefix in dict.fromkeys(prefixes):
        own = getattr(rotary, f"{prefix}inv_freq").tolist()
        parts[prefix] = range(len(frequencies), len(frequencies) + len(own))
        frequencies += own
        scales += [getattr(rotary, f"{prefix}attention_scaling")] * len(own)
    ropes = [
        range(0) if index in family.layers_without_rope else parts[prefix]
        for index, prefix in enumerate(prefixes)
    ]
    axes = [axis % ROPE_AXES for axis, size in enumerate(family.rope_sections) for _ in range(size)]
    if axes and len(axes) != len(frequencies):
        raise ValueError(f"its mrope_section does not add up to {len(frequencies)}")
    by_axis = torch.tensor(axes) if axes else None
    return Rope(torch.tensor(frequencies).float(), torch.tensor(scales).float(), by_axis), ropes


def _convert(
    kernels: Kernels, layer: Any, config: Any, family: Family, window: int, rope: range
) -> DecoderLayer:
    attention = layer.self_attn
    size, softcap = attention.head_dim, family.attention_softcap or 0.0

    def optional_norm(owner: Any, name: str | None) -> Tensor | None:
        norm = getattr(owner, name, None) if name else None
        return None if norm is None else _vector(kernels, norm, family)

    if (sinks := getattr(attention, "sinks", None)) is not None:
        sinks = sinks.to(kernels.device, torch.float32, copy=True)
    return DecoderLayer(
        qkv=_merge(kernels, *(getattr(attention, name) for name in family.qkv)),
        output=_merge(kernels, attention.o_proj),
        mlp=_convert_mlp(kernels, layer, family),
        attention_norm=_vector(kernels, layer.input_layernorm, family),
        mlp_norm=_vector(kernels, getattr(layer, family.mlp_norm), family),
        query_norm=optional_norm(attention, "q_norm"),
        key_norm=optional_norm(attention, "k_norm"),
        shape=KvShape(config.num_key_value_heads, size, size, window),
        attention=Attention(config.num_attention_heads, attention.scaling, window, softcap, sinks),
        rope=rope,
        attention_output_norm=optional_norm(layer, family.attention_output_norm),
        mlp_output_norm=optional_norm(layer, family.mlp_output_norm),
        residual_scale=family.residual_scale,
    )


def _convert_mlp(kernels: Kernels, layer: Any, family: Family) -> Mlp | Mixture:
    def take(names: MlpNames) -> Mlp:
        """Pack an MLP and let go of its modules, since a layer's experts may be gigabytes."""
        gate_up = map(layer.get_submodule, names.gate_up)
        packed = Mlp(
            _merge(kernels, *gate_up, activation=ACTIVATIONS[family.activation]),
            _merge(kernels, layer.get_submodule(names.down)),
        )
        for path in (*names.gate_up, names.down):
            layer.set_submodule(path, torch.nn.Identity())
        return packed

    if not (names := family.mixture) or not (modules := find(layer, names.experts)):
        return take(family.mlp)
    experts: Sequence[Mlp] = [take(names.expert(number)) for number in range(len(modules))]
    gate = find(layer, names.shared_gate)
    return Mixture(
        router=_merge(kernels, layer.get_submodule(names.router)),
        experts=kernels.stack(experts) if isinstance(kernels, StacksExperts) else experts,
        chosen=modules.chosen,
        renormalizes=names.renormalizes,
        shared=take(names.shared) if names.shared else None,
        shared_gate=_merge(kernels, gate) if gate else None,
    )


def _merge(kernels: Kernels, *parts: Any, activation: Activation = Activation.NONE) -> Linear:
    """Pack modules that take the same input as one linear layer."""
    weights, bias = [part.weight for part in parts], _merged_bias(parts)
    if all(isinstance(each, QuantizedWeight) for each in weights):
        if activation and len(weights) == 1:
            both, half = weights[0], weights[0].outputs // 2
            weights = [both.part(0, half), both.part(half, 2 * half)]
        return cast(RunsQuantized, kernels).quantized_linear(weights, bias, activation)
    if all(isinstance(each, Fp8Weight) for each in weights):
        rows = joined([each.read(kernels.device) for each in weights])
        return cast(RunsFp8, kernels).fp8_linear(rows.codes, rows.scales, bias, activation)
    dense = [_dense(each, kernels) for each in weights]
    return kernels.linear(
        torch.cat(dense) if dense[1:] else dense[0].contiguous(), bias, activation
    )


def _merged_bias(parts: Sequence[Any]) -> Tensor | None:
    """Join the parts' biases. An adapter may have given one to only some, and the rest get 0."""
    biases: list[Tensor | None] = [getattr(part, "bias", None) for part in parts]
    if (like := next((each for each in biases if each is not None), None)) is None:
        return None
    sizes = [shape_of(part.weight)[0] for part in parts]
    pairs = zip(biases, sizes, strict=True)
    return torch.cat([like.new_zeros(size) if bias is None else bias for bias, size in pairs])


def _dense(weight: Tensor | Weight, kernels: Kernels) -> Tensor:
    """Return a weight as floats, for the rare layer that is only partly quantized."""
    if isinstance(weight, Weight):
        return floats_of(weight, kernels.device).to(kernels.dtype)
    return weight


def _vector(kernels: Kernels, norm: Any, family: Family) -> Tensor:
    """Return what a norm multiplies by."""
    weight: Tensor = norm.weight
    if family.norm_offset:
        # In 16 bits the sum would lose most of a small weight's digits.
        return weight.to(kernels.device, torch.float32) + family.norm_offset
    return weight.to(kernels.device, kernels.activation_dtype, copy=True)
