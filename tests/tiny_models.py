"""Tiny models with random weights, and their tokenizers, built with no download."""

import json
import string
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BOS, EOS, TURN = "<|endoftext|>", "<|im_end|>", "<|im_start|>"
BOS_ID, EOS_ID, TURN_ID = 0, 1, 2
SPECIALS = [BOS, EOS, TURN]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = (
    "the and of to in is was it for on with as at by that this from once upon time there lived "
    "small cat dog who said hello world user assistant system story tell me about stop end name"
)
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
# What makes each fused family's mixture tiny.
MIXTURES = {
    "mixtral": _EXPERTS,
    "qwen2_moe": _QWEN_EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": _QWEN_EXPERTS | {"norm_topk_prob": True},
    "granitemoe": _EXPERTS,
    "granitemoeshared": _EXPERTS | {"shared_intermediate_size": 64},
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 2},
    "gpt_oss": _EXPERTS | {"num_local_experts": 4},
}

VISION_FAMILIES = ("idefics3", "smolvlm", "llava", "pixtral", "mistral3", "gemma3", "qwen2_5_vl")


def byte_level_tokenizer() -> Tokenizer:
    """Every byte and some English words. Like Llama 3's, it puts BOS before a text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(_bpe(alphabet, space="Ġ"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return _with_specials(tokenizer)


def sentencepiece_tokenizer() -> Tokenizer:
    """Like Llama 2's: a space is "▁", a text's first is dropped, and the unknown goes as bytes."""
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_letters, *".,!?"]
    tokenizer = Tokenizer(_bpe(alphabet, space="▁", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return _with_specials(tokenizer)


def save_tiny_model(
    folder: Path | str,
    family: str = "llama",
    seed: int = 0,
    context: int = 2048,
    chat_template: str | None = CHAT_TEMPLATE,
    *,
    tokenizer: Tokenizer | None = None,
    generation: dict[str, Any] | None = None,
    **config: Any,
) -> Path:
    """Write a float32 checkpoint of a transformers `model_type`.

    `config` goes to config.json and `generation` to generation_config.json. Greedy output is
    varied, holds stray bytes that are no text, and reaches EOS only through a `logit_bias`.
    """
    from safetensors.torch import save_model
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = tokenizer or byte_level_tokenizer()
    ids = {"bos_token_id": BOS_ID, "eos_token_id": EOS_ID}
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": context}
    sizes |= MIXTURES.get(family, {})
    settings = AutoConfig.for_model(family, **SIZES | sizes | ids | {"pad_token_id": None} | config)
    model = AutoModelForCausalLM.from_config(settings)
    _randomise(model, seed)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    save_model(model, str(folder / "model.safetensors"), {"format": "pt"})
    tokenizer.save(str(folder / "tokenizer.json"))
    described = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": EOS}
    if chat_template is not None:
        described["chat_template"] = chat_template
    (folder / "tokenizer_config.json").write_text(json.dumps(described))
    (folder / "generation_config.json").write_text(json.dumps(ids | (generation or {})))
    return folder


def save_tiny_vision_model(folder: Path, family: str, seed: int = 0, **text: Any) -> Path:
    """Write a float32 checkpoint of one of `VISION_FAMILIES`, with its processor's files."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    kind, specials, image, own_text, tower, own, pixels = _vision_recipe(family)
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(specials)
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 2048}
    ids = {"bos_token_id": BOS_ID, "eos_token_id": EOS_ID, "pad_token_id": None}
    own = {k: tokenizer.token_to_id(v) if v in specials else v for k, v in own.items()}
    config = AutoConfig.for_model(
        kind, text_config=SIZES | sizes | ids | own_text | text, vision_config=tower, **own
    )
    model = AutoModelForImageTextToText.from_config(config)
    _randomise(model, seed)
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    content = (
        "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
        "{% for part in message['content'] %}{% if part['type'] == 'image' %}"
        + image
        + "{% else %}{{ part['text'] }}{% endif %}{% endfor %}{% endif %}"
    )
    files = {
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": BOS,
            "eos_token": EOS,
        },
        "chat_template": {
            "chat_template": CHAT_TEMPLATE.replace("{{ message['content'] }}", content)
        },
        "generation_config": ids,
        "preprocessor_config": pixels,
    }
    for name, described in files.items():
        (folder / f"{name}.json").write_text(json.dumps(described))
    return folder


def _vision_recipe(family: str) -> tuple[Any, ...]:
    """Give the model's type, its special tokens, the template's text for an image, and the configs
    of the text model, the tower, the whole and the image processor."""
    tower: dict[str, Any]
    pixels: dict[str, Any]
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    tower |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 4}
    if family in ("idefics3", "smolvlm"):
        tiles = [f"<row_{y}_col_{x}>" for y in (1, 2, 3) for x in (1, 2, 3)]
        specials = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
        name = "Idefics3" if family == "idefics3" else "SmolVLM"
        pixels = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
        pixels["image_processor_type"] = f"{name}ImageProcessor"
        own = {"image_token_id": "<image>", "scale_factor": 4}
        return family, specials + tiles, "<image>", {"model_type": "llama"}, tower, own, pixels
    if family == "llava":
        pixels = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
        pixels["image_processor_type"] = "CLIPImageProcessor"
        tower |= {"model_type": "clip_vision_model", "patch_size": 8}
        own = {"image_token_index": "<image>"}
        return family, ["<image>"], "<image>", {"model_type": "llama"}, tower, own, pixels
    if family in ("mistral3", "pixtral"):
        pixels = {"size": {"longest_edge": 60}, "patch_size": {"height": 4, "width": 4}}
        pixels["image_processor_type"] = "PixtralImageProcessor"
        tower |= {"model_type": "pixtral", "image_size": 64}
        own = {"image_token_index": "[IMG]", "vision_feature_layer": -1}
        if family == "pixtral":
            family, own["vision_feature_select_strategy"] = "llava", "full"
        specials = ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]
        return family, specials, "[IMG]", {"model_type": "mistral"}, tower, own, pixels
    if family == "gemma3":
        specials = ["<image_soft_token>", "<start_of_image>", "<end_of_image>"]
        names = ("image_token_index", "boi_token_index", "eoi_token_index")
        own = dict(zip(names, specials, strict=True)) | {"mm_tokens_per_image": 36}
        text = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 24}
        text |= {"num_hidden_layers": 4, "query_pre_attn_scalar": 16}
        pixels = {"size": {"height": 48, "width": 48}}
        pixels["image_processor_type"] = "Gemma3ImageProcessor"
        return family, specials, specials[1], text, tower | {"image_size": 48}, own, pixels
    specials = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id")
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    tower = {"hidden_size": 32, "intermediate_size": 48, "depth": 2, "num_heads": 2}
    tower |= {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}
    tower["out_hidden_size"] = SIZES["hidden_size"]
    pixels = {"patch_size": 4, "min_pixels": 256, "max_pixels": 3000}
    pixels["image_processor_type"] = "Qwen2VLImageProcessor"
    own = dict(zip(names, specials, strict=True)) | {"tie_word_embeddings": True}
    return family, specials, "".join(specials), {"rope_parameters": rope}, tower, own, pixels


def save_as_published(folder: Path) -> Path:
    """Rewrite a mixture with the names that the hub has, where most experts are apart."""
    from safetensors.torch import load_model
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    load_model(model, folder / "model.safetensors")
    model.save_pretrained(folder)
    return folder


def save_tiny_adapter(
    folder: Path,
    base: Path | str,
    seed: int = 0,
    module: str = "model.layers.0.self_attn.o_proj",
    **config: Any,
) -> Path:
    """Write a LoRA adapter for one square matrix of a tiny model, as PEFT lays it out."""
    import torch
    from safetensors.torch import save_file

    folder.mkdir(parents=True, exist_ok=True)
    a, b = torch.randn(2, 4, SIZES["hidden_size"], generator=torch.Generator().manual_seed(seed))
    weights = {"lora_A": a * 0.2, "lora_B": b.T.contiguous() * 0.2}
    named = {f"base_model.model.{module}.{part}.weight": each for part, each in weights.items()}
    save_file(named, folder / "adapter_model.safetensors")
    lora = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": [module]}
    described = lora | {"base_model_name_or_path": str(base)} | config
    (folder / "adapter_config.json").write_text(json.dumps(described))
    return folder


def _randomise(model: Any, seed: int) -> None:
    """transformers' own start gives nearly flat logits and greedy output that repeats one token."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.requires_grad_(False).named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("sinks"):  # transformers starts them at random.
            parameter.copy_(noise)
        elif parameter.ndim > 1:
            parameter.copy_(noise * 1.8 * model.config.get_text_config().hidden_size ** -0.5)
        else:
            parameter.add_(noise * 0.2)
        # Random signs in the last norm keep a tied head from predicting its own input.
        if name.endswith(("model.norm.weight", "ln_f.weight")):
            parameter.copy_(noise.sign() * 2 - model.config.model_type.startswith("gemma") * 1)
    model.get_output_embeddings().weight[: len(SPECIALS)] *= 0.05


def _bpe(alphabet: list[str], space: str, **options: Any) -> models.BPE:
    """Each word is built up letter by letter, from the space before it."""
    words = [space + word for word in WORDS.split()]
    merges = dict.fromkeys((word[:i], word[i]) for word in words for i in range(1, len(word)))
    pieces = [*SPECIALS, *alphabet, *map("".join, merges)]
    return models.BPE({piece: i for i, piece in enumerate(pieces)}, list(merges), **options)


def _with_specials(tokenizer: Tokenizer) -> Tokenizer:
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, BOS_ID)]
    )
    return tokenizer
