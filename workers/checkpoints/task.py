"""Telling whether a model generates, embeds or reranks, and refusing one that does none of them."""

import json
from pathlib import Path
from typing import Any, cast

from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.jobs.spec import Kind
from tokenspool.workers.checkpoints.gguf.header import parts_of, read_header
from tokenspool.workers.engine.loading.errors import UnsupportedModelError
from tokenspool.workers.engine.models.heads import NOT_SERVED, gives_one_score, other_head_reason
from tokenspool.workers.pooling.recipe import MODULES_FILE, SETTINGS_FILE

# llama.cpp's numbers for mean, CLS and last-token pooling, and for a reranker. 0 is no pooling.
GGUF_POOLINGS, GGUF_RANK = (1, 2, 3), 4
GGUF_HEADS = {"cls.weight", "cls.output.weight"}
# Neither outside engine takes a pair's token ids with their types, which BERT's scores depend on.
ONLY_BUILTIN = "it is a reranker, and only the built-in engine reranks"


def task_of(settings: WorkerSettings, files: Path) -> Kind:
    """Decide by --task, or else by `files`: the model's folder or its GGUF file."""
    try:
        found = _of_folder(files, settings.task) if files.is_dir() else _of_gguf(files)
        task = found if settings.task == "auto" else cast(Kind, settings.task)
        if found == "rerank" and task != found:
            raise UnsupportedModelError(f"it is a reranker, and cannot {task}; leave --task out")
        if task == "rerank" and task != found:
            raise UnsupportedModelError(
                "it has no head that scores a pair of texts; --task rerank needs a cross-encoder"
            )
        if task == "rerank" and settings.is_outside:
            raise UnsupportedModelError(f"{ONLY_BUILTIN}; give --engine builtin")
    except UnsupportedModelError as error:
        raise StartError(f"cannot serve {settings.model}: {error}") from error
    return task


def _of_folder(folder: Path, asked: str) -> Kind:
    # Some rerankers are plain decoders that answer yes or no, so `--task generate` may serve them.
    if asked != "generate":
        if _read(folder / SETTINGS_FILE).get("model_type") == "CrossEncoder":
            return "rerank"
        # An embedding model's config may still name the head of the model it was trained from.
        if (folder / MODULES_FILE).exists():
            return "embed"
    config = _read(folder / "config.json")
    labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
    if gives_one_score(config.get("architectures"), labels):
        return "rerank"
    if reason := other_head_reason(config.get("architectures"), labels):
        raise UnsupportedModelError(reason)
    return "generate"


def _of_gguf(file: Path) -> Kind:
    headers = [read_header(part) for part in parts_of(file)]
    metadata = headers[0].metadata
    architecture = metadata.get("general.architecture")
    if (pooling := metadata.get(f"{architecture}.pooling_type")) in GGUF_POOLINGS:
        return "embed"
    if pooling != GGUF_RANK:
        if not any(GGUF_HEADS & header.tensors.keys() for header in headers):
            return "generate"
        if len(metadata.get(f"{architecture}.classifier.output_labels", ())) > 1:
            raise UnsupportedModelError(f"it is a classifier, which gives labels. {NOT_SERVED}")
    raise UnsupportedModelError(f"{ONLY_BUILTIN}; give its checkpoint in place of a GGUF file")


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}  # Whatever loads the model says what is wrong with it.
