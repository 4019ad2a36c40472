"""Images for vLLM: which models have them, their marker, and the request that takes them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.models.model import Name
from tokenspool.workers.outside.images import EngineImage

GENERATE = "/inference/v1/generate"
OUTSIDE_SAMPLING = ("model", "stream", "cache_salt")
ONLY_OF_COMPLETIONS = ("prompt", "return_token_ids", "return_tokens_as_token_ids")
PROBE = {"type": "text", "text": "probe"}


def with_images(body: dict[str, Any], images: Sequence[EngineImage]) -> tuple[str, dict[str, Any]]:
    """Restate the body of a completion, and return it with its route."""
    sampling = {k: v for k, v in body.items() if k not in OUTSIDE_SAMPLING + ONLY_OF_COMPLETIONS}
    if count := sampling.get("logprobs"):
        # This route counts the drawn token among the alternatives.
        sampling["logprobs"] = min(count + 1, max(count, 20))
    return GENERATE, {
        **{name: body[name] for name in OUTSIDE_SAMPLING if name in body},
        "token_ids": body["prompt"],
        "content_parts": [{"type": "image_url", "url": image.url} for image in images],
        "sampling_params": {"max_tokens": 1} | sampling,
    }


def marker_of(name: Name, tokenizer: Tokenizer) -> str:
    """Find what a chat template writes for an image, or return "" if that is no token."""
    if "image" not in str(template := name.chat_template):
        return ""
    from transformers.utils.chat_template_utils import render_jinja_template

    chats: Any = [[{"role": "user", "content": c}] for c in ([{"type": "image"}, PROBE], [PROBE])]
    source = template.get("default") if isinstance(template, dict) else template
    specials: dict[str, Any] = name.special_tokens
    try:
        rendered: Any = render_jinja_template(chats, chat_template=source, **specials)
    except Exception:
        return ""
    shown, plain = rendered[0]
    before = shown.partition(PROBE["text"])[0]
    marker = before[len(os.path.commonprefix([before, plain])) :].strip()  # noqa: RUF071
    added = tokenizer.get_added_tokens_decoder().values()
    return marker if any(each.content in marker for each in added if each.content.strip()) else ""


def has_tower(settings: WorkerSettings) -> bool:
    """Tell whether a model has a vision tower, by a config.json that is here already."""
    from huggingface_hub import try_to_load_from_cache

    try:
        file: Any = Path(settings.model).expanduser() / "config.json"
        if not file.is_file():
            file = try_to_load_from_cache(settings.model, "config.json", revision=settings.revision)
        return isinstance(file, str | Path) and b'"vision_config"' in Path(file).read_bytes()
    except (OSError, ValueError):
        return False
