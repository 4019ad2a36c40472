"""The transformers configuration that a GGUF file's metadata and tensors amount to."""

from typing import Any

import transformers

from tokenspool.workers.engine.loading.errors import NeedsOtherEngineError, UnsupportedModelError
from tokenspool.workers.engine.loading.gguf.tensors import StoredTensor

# From a file's architecture to transformers' name for it. Mistral's files say llama.
MODEL_TYPES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "gemma", "gemma2", "phi3")},
    **{name: name for name in ("granite", "smollm3")},
    "gemma3": "gemma3_text",
}
# The same for a file with experts. Mixtral's say llama.
MIXTURE_TYPES = {
    **{"llama": "mixtral", "qwen2moe": "qwen2_moe", "qwen3moe": "qwen3_moe"},
    **{"granitemoe": "granitemoe", "olmoe": "olmoe", "gpt-oss": "gpt_oss"},
}
GRANITES = ("granite", "granitemoe")
SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
GRANITE_SCALES = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
DEFAULT_ROPE_THETA = 10_000.0
# Files leave out the attention's scale, which differs in the 27B models. Their depth tells them.
GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
# Every so many layers, one has no window.
GEMMA_PERIODS = {"gemma2": 2, "gemma3": 6}

Fields = dict[str, Any]
Tensors = dict[str, StoredTensor]


def read_architecture(metadata: dict[str, Any]) -> tuple[str, Fields]:
    """Return a file's architecture and the metadata under that name, or refuse its kind."""
    if (kind := metadata.get("general.type", "model")) != "model":
        raise UnsupportedModelError(f"it holds no model, and gives its type as {kind!r}")
    name = str(metadata.get("general.architecture"))
    if name not in MODEL_TYPES | MIXTURE_TYPES:
        known = ", ".join(sorted(MODEL_TYPES | MIXTURE_TYPES))
        raise NeedsOtherEngineError(f"its architecture is {name!r}, and not one of {known}")
    fields = {k.removeprefix(f"{name}."): v for k, v in metadata.items() if k.startswith(name)}
    if name not in (MIXTURE_TYPES if fields.get("expert_count") else MODEL_TYPES):
        raise NeedsOtherEngineError(
            f"it is a {name!r} with {fields.get('expert_count', 0)} experts"
        )
    if fields.get("attention.causal") is False:
        raise NeedsOtherEngineError("its attention is not causal")
    if name in GRANITES and fields.get("rope.scaling.finetuned") is False:
        raise NeedsOtherEngineError("it is a Granite without RoPE")
    return name, fields


def build_config(name: str, fields: Fields, tensors: Tensors, vocabulary_size: int) -> Any:
    """A field that is missing raises KeyError, and one that makes no sense another error."""
    options = {ours: fields[theirs] for ours, theirs in SIZES.items()}
    for ours, size in options.items():
        if isinstance(size, list):
            raise NeedsOtherEngineError(f"its {SIZES[ours]} differs from layer to layer")
        if size < 1 or (ours == "num_hidden_layers" and size > len(tensors)):
            raise ValueError(f"its {SIZES[ours]} is {size}")
    heads = options["num_attention_heads"]
    head_size = fields.get("attention.key_length", options["hidden_size"] // heads)
    options |= {
        "vocab_size": vocabulary_size,
        "head_dim": head_size,
        "num_key_value_heads": fields.get("attention.head_count_kv", heads),
        "rms_norm_eps": fields["attention.layer_norm_rms_epsilon"],
        "rope_parameters": _rope(name, fields, tensors, head_size),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "dtype": "float32" if all(t.type == "F32" for t in tensors.values()) else "bfloat16",
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    if any(each.type == "F16" for each in tensors.values()):
        options["dtype"] = "float16"
    if name in GEMMA_PERIODS:
        options |= _gemma(name, fields, options)
    if name == "phi3":
        options["sliding_window"] = fields.get("attention.sliding_window") or None
        options["original_max_position_embeddings"] = _original_context(fields)
    if name in GRANITES:
        options |= {ours: fields.get(theirs) or 1.0 for ours, theirs in GRANITE_SCALES.items()}
        options["attention_multiplier"] = fields.get("attention.scale") or head_size**-0.5
    if name == "smollm3" and (has_rope := fields.get("attention.rope_pattern")):
        options["no_rope_layers"] = list(map(int, has_rope))
    if not fields.get("expert_count"):
        return transformers.AutoConfig.for_model(MODEL_TYPES[name], **options)
    return transformers.AutoConfig.for_model(
        MIXTURE_TYPES[name], **options | _mixture(name, fields, tensors, options)
    )


def _mixture(name: str, fields: Fields, tensors: Tensors, options: Fields) -> dict[str, Any]:
    """Whether the chosen experts' weights are renormalized follows from the architecture alone."""
    count, chosen = fields["expert_count"], fields["expert_used_count"]
    if not 0 < chosen <= count <= len(tensors):
        raise ValueError(f"it chooses {chosen} of {count} experts")
    # Older files do not state the experts' sizes.
    size = tensors["blk.0.ffn_up.0.weight"].shape[0]
    own: dict[str, Any] = {"num_experts_per_tok": chosen}
    if name in ("qwen2moe", "qwen3moe"):
        own |= {"num_experts": count, "moe_intermediate_size": size}
        own["norm_topk_prob"] = name == "qwen3moe"
    else:
        own |= {"num_local_experts": count, "intermediate_size": size}
    if name == "qwen2moe":
        own["shared_expert_intermediate_size"] = tensors["blk.0.ffn_up_shexp.weight"].shape[0]
        own["qkv_bias"] = "blk.0.attn_q.bias" in tensors
    if name == "gpt-oss":
        own["sliding_window"] = window = fields["attention.sliding_window"]
        own["layer_types"] = _layer_types(fields, options["num_hidden_layers"], window, 2)
        # No key says that the model's YaRN does not round the ends of its ramp.
        if (rope := options["rope_parameters"])["rope_type"] == "yarn":
            own["rope_parameters"] = rope | {"truncate": False}
    return own


def _rope(name: str, fields: Fields, tensors: Tensors, head_size: int) -> dict[str, Any]:
    """Read the keys that llama.cpp reads for these architectures, which leaves out all `yarn_*`.

    Converters write `yarn_attn_factor` both from a factor of YaRN's own scale and from one that
    replaces it, so a file does not tell which is meant.
    """
    theta = fields.get("rope.freq_base", DEFAULT_ROPE_THETA)
    rope = {"rope_type": "default", "rope_theta": theta}
    if (rotated := fields.get("rope.dimension_count", head_size)) != head_size:
        if name != "phi3":
            raise NeedsOtherEngineError(f"its RoPE turns {rotated} of a head's {head_size} values")
        # transformers rounds the product down.
        rope["partial_rotary_factor"] = (rotated + 1e-6) / head_size
    if fields.get("rope.dimension_count_swa", rotated) != rotated or (
        name in ("gemma2", "gpt-oss") and fields.get("rope.freq_base_swa", theta) != theta
    ):
        raise NeedsOtherEngineError("its layers with a window have a RoPE of their own")
    kind = fields.get("rope.scaling.type", "linear")
    factor = fields.get("rope.scaling.factor", fields.get("rope.scale_linear")) or 1.0
    is_stretched = kind != "none" and factor != 1
    original = {"original_max_position_embeddings": _original_context(fields)}
    if "rope_factors_short.weight" in tensors:
        if is_stretched:
            raise NeedsOtherEngineError(f"its LongRoPE is scaled by {factor:g} as well")
        for length in ("short", "long"):
            rope[f"{length}_factor"] = tensors[f"rope_factors_{length}.weight"].floats().tolist()
        stretch = fields["context_length"] / _original_context(fields)
        # Its scale is the file's `attn_factor`, which is applied later, as for every kind.
        rope |= {"rope_type": "longrope", "factor": stretch, "attention_factor": 1.0} | original
    elif kind not in ("none", "linear", "yarn"):
        raise NeedsOtherEngineError(f"its RoPE is scaled by {kind!r}")
    elif is_stretched:
        rope |= {"rope_type": kind, "factor": factor} | (original if kind == "yarn" else {})
    return rope


def _original_context(fields: Fields) -> int:
    return int(fields.get("rope.scaling.original_context_length") or fields["context_length"])


def _layer_types(fields: Fields, layers: int, window: int, usual_period: int) -> list[str]:
    slides = fields.get("attention.sliding_window_pattern", usual_period)
    if not isinstance(slides, list):
        slides = [not slides or (layer + 1) % slides for layer in range(layers)]
    return ["sliding_attention" if window and each else "full_attention" for each in slides]


def _gemma(name: str, fields: Fields, options: dict[str, Any]) -> dict[str, Any]:
    layers, is_second = options["num_hidden_layers"], name == "gemma2"
    window = fields.get("attention.sliding_window", 4096 if is_second else 0)
    by_width = options["hidden_size"] // options["num_attention_heads"]
    is_27b = layers == GEMMA_27B_LAYERS[name]
    own = {
        "layer_types": _layer_types(fields, layers, window, GEMMA_PERIODS[name]),
        "sliding_window": window or options["max_position_embeddings"],
        "query_pre_attn_scalar": by_width if is_27b else options["head_dim"],
        "attn_logit_softcapping": fields.get("attn_logit_softcapping", 50.0 * is_second) or None,
        "final_logit_softcapping": fields.get("final_logit_softcapping", 30.0 * is_second) or None,
    }
    if not is_second:
        theta = fields.get("rope.freq_base_swa", DEFAULT_ROPE_THETA)
        own["rope_parameters"] = {
            "full_attention": options["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": theta},
        }
    return own
