"""Reading a model's name and identity from a GGUF file, with neither torch nor transformers."""

from pathlib import Path
from typing import Any

from tokenspool.errors import StartError, first_line
from tokenspool.tasks.models.model import Identity, Model, Name
from tokenspool.workers.checkpoints.digests import digest_files
from tokenspool.workers.checkpoints.gguf.ends import end_ids
from tokenspool.workers.checkpoints.gguf.header import parts_of, read_header
from tokenspool.workers.checkpoints.gguf.tokenizer import UnknownTokenizerError, build_tokenizer
from tokenspool.workers.checkpoints.summary import summarize_gguf

SPECIAL_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
SAMPLING_DEFAULTS = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def describe_gguf(file: Path, name: str, embeds: bool = False) -> Model:
    parts = parts_of(file)
    headers = list(map(read_header, parts))
    metadata, summary = headers[0].metadata, summarize_gguf(headers)
    fields = _under("tokenizer.ggml.", metadata)
    if not fields.get("tokens"):
        is_adapter = metadata.get("general.type") == "adapter"
        hint = "; it is an adapter, so give it as --adapter NAME=PATH" if is_adapter else ""
        raise StartError(f"{file} has no tokenizer in it{hint}")
    try:
        tokenizer = build_tokenizer(fields, metadata.get("general.architecture", ""), embeds)
        tokens, eos_ids = fields["tokens"], end_ids(fields)
        specials = {
            f"{ours}_token": tokens[number]
            for ours, theirs in SPECIAL_TOKENS.items()
            if (number := fields.get(f"{theirs}_token_id", len(tokens))) < len(tokens)
        }
        given = _under("general.sampling.", metadata)
        defaults = {k: round(given[v], 6) for k, v in SAMPLING_DEFAULTS.items() if v in given}
    except UnknownTokenizerError as error:
        raise StartError(
            f"{file} has {error}, which is not known here; start the engine yourself, and attach"
            " to it with --engine-url and the original model's name or folder as --model"
        ) from error
    except Exception as error:
        raise StartError(f"the tokenizer in {file} is damaged: {first_line(error)}") from error
    return Model(
        Name(name, _chat_template(metadata), specials, defaults),
        Identity(digest_files(parts), len(tokens), eos_ids, tokenizer.to_str(), summary=summary),
    )


def _chat_template(metadata: dict[str, Any]) -> str | dict[str, str] | None:
    default: str | None = metadata.get("tokenizer.chat_template")
    named = _under("tokenizer.chat_template.", metadata)
    return named | ({"default": default} if default else {}) if named else default


def _under(prefix: str, metadata: dict[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
