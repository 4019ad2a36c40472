"""Reading a model's name and identity from its files."""

from pathlib import Path
from typing import Any

import transformers

from tokenspool.errors import StartError, first_line
from tokenspool.tasks.models.model import Identity, Model, Name
from tokenspool.workers.checkpoints.files import find_file, revision_of, tokenizer_folder
from tokenspool.workers.checkpoints.summary import summarize_folder
from tokenspool.workers.checkpoints.vision import read_vision
from tokenspool.workers.pooling.recipe import read_json

SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def describe_model(folder: Path, name: str, vocabulary_size: int, weights: str = "") -> Model:
    """`weights` is their digest, for a folder that may not have them."""
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            tokenizer_folder(folder), trust_remote_code=False
        )
        backend = tokenizer.backend_tokenizer
        config = read_json(find_file(folder, "config.json"))
        generation = read_json(find_file(folder, "generation_config.json"))
    except Exception as error:
        raise StartError(f"cannot read the tokenizer of {name}: {first_line(error)}") from error
    # With no tokenizer files, transformers makes up one that knows only its special tokens.
    if not backend.encode("a", add_special_tokens=False).ids or backend.get_vocab_size() < 32:
        raise StartError(f"the model {name} has no tokenizer; put a tokenizer.json beside it")
    backend.no_padding()
    backend.no_truncation()

    config = config.get("text_config", {}) | config
    ends = generation.get("eos_token_id", config.get("eos_token_id"))
    ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
    defaults = {k: generation[k] for k in SAMPLING_DEFAULTS if generation.get(k) is not None}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    eos_ids = sorted({end for end in ends if end is not None and 0 <= end < vocabulary_size})
    specials = {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)}
    response_template = getattr(tokenizer, "response_template", None)
    vision, template = read_vision(folder, tokenizer.convert_ids_to_tokens), tokenizer.chat_template
    if vision and "image" not in str(template):
        # Older checkpoints keep the template that knows images in the processor's own file.
        of_processor = read_json(find_file(folder, "chat_template.json"))
        template = of_processor.get("chat_template", template)
    return Model(
        Name(
            name,
            template,
            specials,
            defaults,
            response_template,
            matryoshka=_matryoshka(config),
            vision=vision,
        ),
        Identity(
            weights or revision_of(folder),
            vocabulary_size,
            eos_ids,
            backend.to_str(),
            summary=summarize_folder(folder, config),
        ),
    )


def _matryoshka(config: dict[str, Any]) -> list[int] | bool:
    """Read the two keys of config.json that vLLM reads for this."""
    listed = config.get("matryoshka_dimensions")
    return listed if listed and isinstance(listed, list) else config.get("is_matryoshka") is True
