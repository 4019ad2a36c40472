"""Describing the model of an outside engine, whose weights may be on another machine."""

import contextlib
import hashlib
import json
import logging
from dataclasses import replace
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_url

from tokenspool.errors import StartError, first_line
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.models.model import Model
from tokenspool.workers.checkpoints.digests import digest_files, digest_parts
from tokenspool.workers.checkpoints.files import (
    SMALL_FILES,
    fetch_if_possible,
    find_config,
    has_weights,
    is_adapter,
    revision_of,
    shards_in,
)
from tokenspool.workers.checkpoints.gguf.files import find_gguf, is_gguf
from tokenspool.workers.checkpoints.task import task_of
from tokenspool.workers.pooling.recipe import read_prompts

log = logging.getLogger(__name__)


def with_task(settings: WorkerSettings) -> WorkerSettings:
    """Settle `--task auto` by the model's files."""
    files = (find_gguf if is_gguf(settings.model) else find_config)(
        settings.model, settings.revision
    )
    return replace(settings, task=task_of(settings, files))


def describe_without_weights(settings: WorkerSettings) -> Model:
    """Describe --model as the built-in engine would, so that the two can share a queue."""
    model, name = settings.model, settings.served_name
    if is_gguf(model):
        from tokenspool.workers.checkpoints.gguf.description import describe_gguf

        return describe_gguf(find_gguf(model, settings.revision), name, settings.task == "embed")

    folder = find_config(model, settings.revision)
    if is_adapter(folder):
        raise StartError(f"{model} is an adapter; give its base as --model, and it as --adapter")
    is_on_hub = not Path(model).expanduser().is_dir()
    fetch_if_possible(model, folder, SMALL_FILES)
    try:
        config = json.loads((folder / "config.json").read_bytes())
        size = int(config.get("text_config", {}).get("vocab_size") or config["vocab_size"])
        files, prompts = _weight_files(folder), read_prompts(folder)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartError(f"cannot read the configuration of {model}: {error!r:.200}") from error
    if has_weights(folder):
        weights = revision_of(folder)
    elif not (weights := _digest_on_hub(settings, folder, files) if is_on_hub else ""):
        weights = f"{digest_files([folder / 'config.json'])}:{folder.resolve().name}"

    from tokenspool.workers.checkpoints.description import describe_model

    described = describe_model(folder, name, size, weights)
    return Model(replace(described.name, prompts=prompts), described.identity)


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    return (index.exists() and shards_in(index)) or [folder / "model.safetensors"]


def _digest_on_hub(settings: WorkerSettings, folder: Path, files: list[Path]) -> str:
    """Ask the hub for the weights' digests. The answer is kept, so an outage changes nothing."""
    kept = Path(settings.kernel_dir).expanduser() / f"weights-{folder.name}"
    with contextlib.suppress(OSError):
        if known := kept.read_text():
            return known
    digests = [hashlib.sha256((folder / "config.json").read_bytes()).hexdigest()]
    try:
        for file in files:
            url = hf_hub_url(settings.model, file.name, revision=folder.name)
            digests.append(str(get_hf_file_metadata(url).etag))
    except Exception as error:
        log.warning("The weights are known only by their commit: %s", first_line(error))
        return ""
    digest = digest_parts(digests)
    with contextlib.suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(digest)
    return digest
