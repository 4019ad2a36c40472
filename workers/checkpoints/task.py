"""Telling whether a model generates text or embeds it, and refusing one that does neither."""

import json
from pathlib import Path
from typing import Any

from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers.checkpoints.gguf.header import parts_of, read_header
from tokenspool.workers.engine.models.heads import NOT_SERVED, RERANKER, other_head_reason
from tokenspool.workers.pooling.recipe import MODULES_FILE, SETTINGS_FILE

# llama.cpp's mean, cls and last, and a reranker's. 0 is none.
GGUF_POOLINGS, GGUF_RANK = (1, 2, 3), 4
GGUF_HEADS = {"cls.weight", "cls.output.weight"}


def embeds(settings: WorkerSettings, files: Path) -> bool:
    """Decide by --task, or else by `files`: the model's folder or its GGUF file."""
    pools, refusal = _of_folder(files, settings.task) if files.is_dir() else _of_gguf(files)
    if refusal:
        raise StartError(f"cannot serve {settings.model}: {refusal}")
    return pools if settings.task == "auto" else settings.task == "embed"


def _of_folder(folder: Path, task: str) -> tuple[bool, str | None]:
    config, has_modules = _read(folder / "config.json"), (folder / MODULES_FILE).exists()
    # Some rerankers are plain decoders that answer yes or no, and those may be asked to.
    if _read(folder / SETTINGS_FILE).get("model_type") == "CrossEncoder" and task != "generate":
        return False, RERANKER
    # An embedding model's config may still name the head of the model that it was trained from.
    if has_modules and task != "generate":
        return True, None
    labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
    return False, other_head_reason(config.get("architectures"), labels)


def _of_gguf(file: Path) -> tuple[bool, str | None]:
    headers = [read_header(part) for part in parts_of(file)]
    metadata = headers[0].metadata
    architecture = metadata.get("general.architecture")
    if (pooling := metadata.get(f"{architecture}.pooling_type")) in GGUF_POOLINGS:
        return True, None
    if pooling == GGUF_RANK:
        return False, RERANKER
    if not any(GGUF_HEADS & header.tensors.keys() for header in headers):
        return False, None
    if len(metadata.get(f"{architecture}.classifier.output_labels", ())) > 1:
        return False, f"it is a classifier, which gives labels. {NOT_SERVED}"
    return False, RERANKER


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}  # Whatever loads the model says what is wrong with it.
