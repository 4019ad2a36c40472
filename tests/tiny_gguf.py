"""A tiny model of `tiny_models` as a GGUF file, laid out as llama.cpp's converter does it."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy
from gguf import GGMLQuantizationType as TensorType
from safetensors.numpy import load_file, save_file

from tests.tiny_models import BOS_ID, CHAT_TEMPLATE, EOS_ID

ARCHITECTURES = {
    **{"mistral": "llama", "gemma3_text": "gemma3", "mixtral": "llama", "gpt_oss": "gpt-oss"},
    **{"qwen2_moe": "qwen2moe", "qwen3_moe": "qwen3moe"},
}
INTERLEAVED = ("llama", "granite", "granitemoe", "smollm3")
OPTIONAL = {
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "sliding_window": "sliding_window",
    "attention_multiplier": "attention_scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
# The gguf package cannot make these, so they get random blocks: where the scales lie, and a size.
RANDOM_SCALES = {
    TensorType.Q4_K: (0, [4e-4, 3e-3]),
    TensorType.Q5_K: (0, [2e-4, 3e-3]),
    TensorType.Q6_K: (208, [8e-5]),
}


def save_as_gguf(
    folder: Path,
    file: Path,
    type_of: Callable[[str], str] = lambda name: "F32",
    *,
    change: Callable[[Any, dict[str, Any]], None] = lambda writer, tensors: None,
    tensors_per_file: int = 0,
) -> Path:
    """Convert a model with a byte-level tokenizer, and return the first file.

    `type_of` gives each matrix its type, by its name in the file. What that does to the values is
    written back to `folder`, which so holds the same model. `change` may edit what is written.
    """
    config = json.loads((folder / "config.json").read_text())
    family = ARCHITECTURES.get(config["model_type"], config["model_type"])
    writer = gguf.GGUFWriter(file, family, split_max_tensors=tensors_per_file)
    _add_sizes(writer, config)
    _add_tokenizer(writer, json.loads((folder / "tokenizer.json").read_text()))
    tensors = _add_rope(writer, config)

    kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(kinds[family], config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    weights, types = load_file(folder / "model.safetensors"), {}
    for original, weight in _as_converted(weights, family):
        name = names.get_name(original, try_suffixes=[".weight", ".bias"]) or original
        if family == "gpt-oss":
            name = name.replace("ffn_norm", "post_attention_norm")
        if original == "lm_head.weight" and config.get("tie_word_embeddings", True):
            name = "token_embd.weight"
        is_matrix = weight.ndim > 1 and name.endswith(".weight") and "ffn_gate_inp" not in name
        types[name] = TensorType[type_of(name)] if is_matrix else TensorType.F32
        stored = quantize(weight.copy(), types[name])
        weight[...] = gguf.dequantize(stored, types[name])
        if family in INTERLEAVED and (count := heads.get(original.split(".")[-2])):
            # llama.cpp rotates neighbours, where transformers pairs a head's two halves.
            halves = stored.reshape(count, 2, -1, *stored.shape[1:])
            stored = halves.swapaxes(1, 2).reshape(stored.shape)
        is_shifted = family.startswith("gemma") and name.endswith("norm.weight")
        tensors[name] = stored + 1 if is_shifted else stored
    if set(types.values()) != {TensorType.F32}:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})

    change(writer, tensors)
    for name, stored in tensors.items():
        writer.add_tensor(name, stored, raw_dtype=types.get(name))
    files = writer.format_shard_names(file)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return files[0]


def save_tiny_projector(file: Path, width: int) -> Path:
    """Write an mmproj file of Gemma 3's kind, which makes four tokens of any image."""
    writer, inner, chance = gguf.GGUFWriter(file, "clip"), 32, numpy.random.default_rng(0)
    writer.add_string("clip.projector_type", "gemma3")
    for flag in ("has_vision_encoder", "use_gelu"):
        writer.add_bool(f"clip.{flag}", True)
    sizes = {"image_size": 32, "patch_size": 4, "projection_dim": width, "block_count": 1}
    sizes |= {"embedding_length": inner, "feed_forward_length": 48, "attention.head_count": 1}
    for name, size in sizes.items():
        writer.add_uint32(f"clip.vision.{name}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for name in ("mean", "std"):
        writer.add_array(f"clip.vision.image_{name}", [0.5] * 3)
    shapes: dict[str, tuple[int, ...]] = {}
    shapes |= {f"v.blk.0.attn_{each}": (inner, inner) for each in ("q", "k", "v", "out")}
    shapes |= {"v.blk.0.ffn_up": (48, inner), "v.blk.0.ffn_down": (inner, 48)}
    shapes |= {"v.patch_embd": (inner, 3, 4, 4), "v.position_embd": (64, inner)}
    shapes |= {"mm.input_projection": (inner, width), "mm.soft_emb_norm": (inner,)}
    shapes |= dict.fromkeys(("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"), (inner,))
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", 0.3 * chance.standard_normal(shape, numpy.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def _as_converted(weights: dict[str, Any], family: str) -> Iterator[tuple[str, Any]]:
    """Yield views of the weights, with the names and shapes that llama.cpp's converter gives."""
    for name, weight in weights.items():
        layer = ".".join(name.split(".")[:3])
        if ".experts." in name:
            part = "bias" if name.endswith("_bias") else "weight"
            is_turned = family == "gpt-oss" and part == "weight"
            stack = weight.swapaxes(1, 2) if is_turned else weight
            if "down_proj" in name:
                yield f"{layer}.mlp.experts.down_proj.{part}", stack
                continue
            halves = (
                (stack[:, ::2], stack[:, 1::2]) if family == "gpt-oss" else numpy.split(stack, 2, 1)
            )
            for matrix, half in zip(("gate", "up"), halves, strict=True):
                yield f"{layer}.mlp.experts.{matrix}_proj.{part}", half
        elif name.endswith("moe.router.weight"):
            yield f"{layer}.mlp.gate.weight", weight
        elif "shared_expert_gate" in name:
            yield name, weight[0]
        else:
            yield name.replace("sinks", "sinks.weight"), weight


def quantize(weight: Any, kind: TensorType) -> Any:
    if kind not in RANDOM_SCALES:
        return gguf.quantize(weight, kind)
    (block, size), (at, scales) = gguf.GGML_QUANT_SIZES[kind], RANDOM_SCALES[kind]
    draw = numpy.random.default_rng(weight.view("uint32").flat[0])
    blocks = draw.integers(256, size=(weight.size // block, size), dtype="uint8")
    drawn = (scales * draw.uniform(0.5, 1.5, (len(blocks), 1))).astype("float16")
    blocks[:, at : at + 2 * len(scales)] = drawn.view("uint8")
    return blocks.reshape(*weight.shape[:-1], -1)


def _add_sizes(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if experts := config.get("num_local_experts") or config.get("num_experts"):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config["num_experts_per_tok"])
        size = config.get("moe_intermediate_size", config["intermediate_size"])
        writer.add_expert_feed_forward_length(size)
    if size := config.get("shared_expert_intermediate_size"):
        writer.add_expert_shared_feed_forward_length(size)
    for name, field in OPTIONAL.items():
        if config.get(name) and writer.arch != "llama":
            getattr(writer, f"add_{field}")(config[name])


def _add_rope(writer: gguf.GGUFWriter, config: dict[str, Any]) -> dict[str, Any]:
    """Return the tensors that go with it."""
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    size = int(config["head_dim"] * rope.get("partial_rotary_factor", 1))
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if original := rope.get("original_max_position_embeddings"):
        writer.add_rope_scaling_orig_ctx_len(original)
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "longrope":
        stretch = numpy.log(config["max_position_embeddings"] / original) / numpy.log(original)
        writer.add_rope_scaling_attn_factors(float(numpy.sqrt(1 + stretch)))
        factors = {length: rope[f"{length}_factor"] for length in ("short", "long")}
        return {f"rope_factors_{k}.weight": numpy.float32(v) for k, v in factors.items()}
    if rope["rope_type"] == "llama3":
        from transformers import LlamaConfig
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        scaled = ROPE_INIT_FUNCTIONS["llama3"](LlamaConfig(**config))[0].numpy()
        plain = rope["rope_theta"] ** -(numpy.arange(0, size, 2) / size)
        return {"rope_freqs.weight": numpy.float32(plain / scaled)}
    return {}


def _add_tokenizer(writer: gguf.GGUFWriter, described: dict[str, Any]) -> None:
    added = {each["content"]: each["id"] for each in described["added_tokens"]}
    vocabulary, kind = described["model"]["vocab"] | added, gguf.TokenType
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([kind.CONTROL if each in added else kind.NORMAL for each in tokens])
    writer.add_token_merges([" ".join(pair) for pair in described["model"]["merges"]])
    writer.add_bos_token_id(BOS_ID)
    writer.add_eos_token_id(EOS_ID)
    writer.add_add_bos_token(True)
    writer.add_chat_template(CHAT_TEMPLATE)
