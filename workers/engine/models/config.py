"""What a transformers configuration says about whether and how a model can be served."""

from copy import deepcopy
from typing import Any

import transformers

from tokenspool.workers.engine.models.heads import other_head_reason

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}
LENGTH_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
# Models of images and text that pass text to an ordinary decoder as it is.
WRAPPERS = {
    "aya_vision",
    "gemma3",
    "idefics3",
    "internvl",
    "llava",
    "llava_next",
    "mistral3",
    "qwen2_5_vl",
    "smolvlm",
}
# From their weights' names, in the older form and the newer, to the decoder's own.
TEXT_MODEL_NAMES = {
    r"^language_model\.model\.": "model.",
    r"^language_model\.lm_head": "lm_head",
    r"^model\.language_model\.": "model.",
    r"^model\.text_model\.": "model.",
}


def served_config(config: Any) -> Any:
    """Return the config of the decoder inside a model of images and text, or else `config`."""
    if config.model_type not in WRAPPERS:
        return config
    text = deepcopy(config.get_text_config())
    if config.model_type == "qwen2_5_vl":
        text = _as_qwen2(text, config.tie_word_embeddings)
    text.dtype = config.dtype or text.dtype
    if quantization := getattr(config, "quantization_config", None):
        text.quantization_config = quantization
    return text


def _as_qwen2(text: Any, is_tied: bool) -> Any:
    """Qwen2.5-VL's decoder is Qwen2's, but for the positions of an image's rows."""
    fields = text.to_dict() | {"tie_word_embeddings": is_tied, "architectures": None}
    fields["mrope_section"] = fields["rope_parameters"].pop("mrope_section", [16, 24, 24])
    fields["rope_parameters"].pop("type", None)
    del fields["model_type"]
    return transformers.AutoConfig.for_model("qwen2", **fields)


def not_a_decoder_reason(config: Any) -> str | None:
    """Say why no engine could generate text with this model, if so."""
    if reason := other_head_reason(config.architectures, config.num_labels):
        return reason
    if config.is_encoder_decoder:
        return "it is an encoder-decoder, and only decoders are supported"
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return None
        return f"'{config.model_type}' is not a causal language model"
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", True
    ):
        return f"'{config.model_type}' is an encoder, which serves only with --task embed"
    return None


def unsupported_reason(config: Any) -> str | None:
    """Say why paged attention cannot serve this decoder, if that shows before it is loaded."""
    text = config.get_text_config()
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return f"the text model of '{config.model_type}' does not run apart from the rest"
    if getattr(text, "alibi", False) or config.model_type in ("bloom", "mpt"):
        return "it uses ALiBi positions, which the paged attention does not have"
    architecture: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    other_layers = set(getattr(text, "layer_types", None) or ()) - ATTENTION_LAYERS
    if other_layers:
        kinds = ", ".join(sorted(other_layers))
        return f"it has state-space or other layers ({kinds}) that a paged KV pool cannot hold"
    if not architecture.is_backend_compatible():
        return f"transformers' {architecture.__name__} does not take another attention function"
    if not context_length(config):
        return "its config.json gives no context length"
    return None


def context_length(config: Any) -> int:
    """Return how many positions the model has with one fixed set of RoPE frequencies.

    Dynamic RoPE changes them only past the stated length, and LongRoPE past its original one. They
    then follow a batch's longest sequence, which would make one job depend on the others.
    """
    text = config.get_text_config()
    length: int = next((size for name in LENGTH_FIELDS if (size := getattr(text, name, 0))), 0)
    lengths = []
    for rope in _rope_parameters(text):
        original = rope.get("original_max_position_embeddings") or length
        if rope.get("rope_type") == "longrope":
            return min(length, original)
        if rope.get("rope_type") == "yarn":
            # Qwen's instructions add YaRN to config.json and leave the stated length as it was.
            lengths.append(int(original * (rope.get("factor") or 1)))
    return max([length, *lengths])


def has_longrope(config: Any) -> bool:
    parameters = _rope_parameters(config.get_text_config())
    return any(each.get("rope_type") == "longrope" for each in parameters)


def overflows_float16(config: Any) -> bool:
    """Tell whether the model's hidden state grows past 65,504, the largest float16."""
    return bool(config.get_text_config().model_type == "gemma3_text")


def layer_window(config: Any, layer: int) -> int:
    """Return the layer's sliding window, or 0 if it has none."""
    kinds = getattr(config, "layer_types", None)
    slides = not kinds or kinds[layer % len(kinds)] == "sliding_attention"
    return (getattr(config, "sliding_window", 0) or 0) if slides else 0


def _rope_parameters(config: Any) -> list[dict[str, Any]]:
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer = [each for each in parameters.values() if isinstance(each, dict)]
    return [parameters, *by_layer]
