"""Prompts that ask a code model for the text between a prefix and a suffix."""

from tokenspool.web.http.request.errors import invalid
from tokenspool.web.http.services.models import ServedModel

# The tokens before the prefix, before the suffix and before the answer.
MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder and Granite
    tuple(f"<\uff5cfim\u2581{part}\uff5c>" for part in ("begin", "hole", "end")),  # DeepSeek
)


def infill_markers(model: ServedModel) -> tuple[str, ...] | None:
    find = model.tokenizer.token_to_id
    return next((each for each in MARKERS if None not in map(find, each)), None)


def infill_prompt(model: ServedModel, prefix: str, suffix: str) -> list[int]:
    if not (markers := infill_markers(model)):
        message = (
            f"{model.name.id} does not support insert: it has no tokens for filling in the middle."
            " Leave suffix out, or use a code model such as Qwen2.5-Coder."
        )
        raise invalid("suffix", message, "unsupported_parameter")
    before, between, after = markers
    prefix, suffix = map(model.control_tokens.as_text, (prefix, suffix))
    text = f"{before}{prefix}{between}{suffix}{after}"
    return model.encode("") + model.encode(text, add_special_tokens=False)
