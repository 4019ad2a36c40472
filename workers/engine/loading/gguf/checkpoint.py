"""A GGUF model as a source of weights."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tokenspool.errors import first_line
from tokenspool.workers.checkpoints.gguf.header import damaged, parts_of, read_header
from tokenspool.workers.engine.loading.errors import NeedsOtherEngineError, UnsupportedModelError
from tokenspool.workers.engine.loading.gguf.config import build_config, read_architecture
from tokenspool.workers.engine.loading.gguf.tensors import open_tensors, unstack_experts
from tokenspool.workers.engine.models.experts import routers, split_experts
from tokenspool.workers.engine.models.meta import meta_model, restore_buffers
from tokenspool.workers.engine.quantization.modules import QuantizedLinear, stand_in

# From the name of a module in transformers to that of its tensors in a file.
ENDS = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
IN_A_LAYER = {
    "input_layernorm": "attn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "qkv")},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in ("q", "k")},
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "mlp.gate_up_proj": "ffn_up",
    **dict.fromkeys(("mlp.gate", "mlp.router", "block_sparse_moe.router"), "ffn_gate_inp"),
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
# Gemma 2 and 3 have a norm on either side of the attention and of the MLP.
IN_A_LAYER_WITH_FOUR_NORMS = IN_A_LAYER | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
LAYER_NAMES = {
    **dict.fromkeys(("gemma2", "gemma3"), IN_A_LAYER_WITH_FOUR_NORMS),
    "gpt-oss": IN_A_LAYER
    | {"post_attention_layernorm": "post_attention_norm", "self_attn": "attn_sinks"},
}
# In these, llama.cpp rotates neighbours, where transformers pairs a head's two halves.
INTERLEAVED = {"llama", "granite", "granitemoe", "smollm3"}
LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
EXPERT = re.compile(r"\w+\.experts\.(\d+)\.(\w+)_proj")
ROPE_DIVISORS = "rope_freqs.weight"  # Llama 3's scaling
ROPE_TENSORS = {ROPE_DIVISORS, "rope_factors_short.weight", "rope_factors_long.weight"}


class GgufCheckpoint:
    def __init__(self, file: Path):
        self._file, *others = parts_of(file)
        header = read_header(self._file)
        self._architecture, fields = read_architecture(header.metadata)
        if (count := header.metadata.get("split.count") or 1) != 1 + len(others):
            raise UnsupportedModelError(
                f"it is one of {count} files, which need names like NAME-00001-of-{count:0>5}.gguf"
            )
        self._tensors = open_tensors(self._file, header)
        for part in others:
            self._tensors |= open_tensors(part, read_header(part))
        sizes: Counter[str] = Counter()
        for tensor in self._tensors.values():
            sizes[tensor.type] += tensor.nbytes * tensor.is_quantized
        self.quantization = "+".join(kind for kind, _ in (+sizes).most_common())
        unstack_experts(self._tensors)
        for name, gate in self._tensors.items():
            if "ffn_gate_inp_shexp" in name and len(gate.shape) == 1:
                self._tensors[name] = replace(gate, shape=(1, *gate.shape))
        try:
            tokens = len(header.metadata["tokenizer.ggml.tokens"])
            self.config = build_config(self._architecture, fields, self._tensors, tokens)
            self._rope_scale = float(fields.get("rope.scaling.attn_factor", 1.0))
            self._arrange_attention()
            model = split_experts(meta_model(self.config, torch.float32))
        except UnsupportedModelError:
            raise
        except KeyError as error:
            raise damaged(self._file, f"it lacks {error}") from error
        except Exception as error:
            reason = f"its sizes make no model ({first_line(error)})"
            raise damaged(self._file, reason) from error
        self._check_tensors(model)

    def outline(self, dtype: torch.dtype) -> Any:
        model = split_experts(meta_model(self.config, dtype))
        for path, module in list(model.named_modules()):
            stored = self._tensors.get(f"{self._stored_name(path)}.weight")
            if stored and stored.is_quantized:
                model.set_submodule(path, stand_in(module, stored.quantized(), dtype))
        if self.config.tie_word_embeddings and self._tensors["token_embd.weight"].is_quantized:
            model.lm_head = QuantizedLinear(model.model.embed_tokens.weight)
        return model

    def read(self, dtype: torch.dtype, device: torch.device) -> Any:
        model = self.outline(dtype)
        for name, module, part, _ in list(self._parameters(model)):
            values = self._tensors[name].floats()
            if self._architecture.startswith("gemma") and name.endswith("norm.weight"):
                values = values.float() - 1  # transformers adds the 1 that a file has added.
            # On its way to a GPU it stays a map of the file, and is cast there.
            values = values.to(dtype) if device.type == "cpu" else values
            setattr(module, part, nn.Parameter(values, requires_grad=False))
        decoder = model.model
        if self.config.tie_word_embeddings:
            model.lm_head.weight = decoder.embed_tokens.weight
        restore_buffers(model)
        self._adjust_rope(decoder.rotary_emb)
        model.set_attn_implementation("eager")
        return model

    def _adjust_rope(self, rotary: Any) -> None:
        """Apply what a file may say of any kind of RoPE, and a transformers config cannot."""
        if divisors := self._tensors.get(ROPE_DIVISORS):
            rotary.inv_freq /= divisors.floats()
        for name in [name for name in vars(rotary) if name.endswith("attention_scaling")]:
            setattr(rotary, name, getattr(rotary, name) * self._rope_scale)

    def _arrange_attention(self) -> None:
        """Part Q, K and V where only the file joins them, and mark rows that it has reordered."""
        config, tensors = self.config, self._tensors
        heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        ends = [0, *accumulate(count * config.head_dim for count in heads)]
        for name in [name for name in tensors if ".attn_qkv." in name]:
            if self._architecture != "phi3" and tensors[name].shape[0] == ends[-1]:
                joined = tensors.pop(name)
                for part, rows in zip("qkv", pairwise(ends), strict=True):
                    tensors[name.replace("qkv", part)] = joined.part(*rows)
        if self._architecture in INTERLEAVED:
            for name in [name for name in tensors if re.search(r"\.attn_[qk]\.", name)]:
                tensors[name] = replace(tensors[name], interleaved=config.head_dim)

    def _check_tensors(self, model: Any) -> None:
        """Refuse a file that does not have just the tensors of the model, in their shapes."""
        shapes = {name: tuple(values.shape) for name, _, _, values in self._parameters(model)}
        if ROPE_DIVISORS in self._tensors and self._architecture in INTERLEAVED:
            shapes[ROPE_DIVISORS] = (self.config.head_dim // 2,)
        unused = self._tensors.keys() - shapes.keys() - (ROPE_TENSORS - {ROPE_DIVISORS})
        for name, shape in shapes.items():
            if not (stored := self._tensors.get(name)):
                if name.endswith(".bias"):
                    raise NeedsOtherEngineError(f"it has no {name}, as is usual for its kind")
                raise damaged(self._file, f"it lacks {name}")
            if stored.shape != shape:
                found = f"its {name} has the shape {list(stored.shape)}, not {list(shape)}"
                raise damaged(self._file, found)
            if stored.is_quantized and len(shape) == 1:
                raise NeedsOtherEngineError(f"its {name} is quantized, and is no matrix")
        floats = set(routers(model))
        for name, module, _, _ in self._parameters(model):
            if module in floats and self._tensors[name].is_quantized:
                raise NeedsOtherEngineError(f"its {name} is quantized, and chooses experts")
        if unused:
            raise NeedsOtherEngineError(f"it has {min(unused)}, which is unusual for its kind")

    def _parameters(self, model: Any) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
        """Yield each weight's name in the file, its module, its name there, and itself."""
        for path, module in model.named_modules():
            if path != "lm_head" or not self.config.tie_word_embeddings:
                for part, values in module.named_parameters(recurse=False):
                    ending = "bias" if part == "bias" else "weight"
                    yield f"{self._stored_name(path)}.{ending}", module, part, values

    def _stored_name(self, path: str) -> str | None:
        if not (found := LAYER.fullmatch(path)):
            return ENDS.get(path)
        if expert := EXPERT.fullmatch(found[2]):
            return f"blk.{found[1]}.ffn_{expert[2]}.{expert[1]}"
        name = LAYER_NAMES.get(self._architecture, IN_A_LAYER).get(found[2])
        return name and f"blk.{found[1]}.{name}"
