"""From a worker's settings to its devices and a loaded model, or a refusal in one line."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from tokenizers import Tokenizer

from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.models.model import Model as Description
from tokenspool.workers.checkpoints.description import describe_model
from tokenspool.workers.checkpoints.files import base_of, fetch_weights, find_model
from tokenspool.workers.checkpoints.gguf.description import describe_gguf
from tokenspool.workers.engine.drafts import loading as drafting
from tokenspool.workers.engine.drafts.model import DraftModel
from tokenspool.workers.engine.drafts.speculator import Speculation
from tokenspool.workers.engine.loading.adapter import Adapter
from tokenspool.workers.engine.loading.checkpoint import Checkpoint
from tokenspool.workers.engine.loading.errors import NeedsOtherEngineError, UnsupportedModelError
from tokenspool.workers.engine.loading.exactness import load_exactly
from tokenspool.workers.engine.loading.loader import (
    LoadedModel,
    LoadOptions,
    Shard,
    load_from,
    open_checkpoint,
    prepare,
)
from tokenspool.workers.engine.loading.snapshot import Prepared, Snapshot
from tokenspool.workers.engine.memory.budget import in_units
from tokenspool.workers.engine.models.config import context_length, has_longrope
from tokenspool.workers.engine.models.interface import Model
from tokenspool.workers.engine.quantization.recipes import LABELS
from tokenspool.workers.hardware import check_gpus, parse_device

log = logging.getLogger(__name__)

CPU = torch.device("cpu")


def set_up_thread(device: torch.device, threads: int) -> None:
    # Both of these belong to the thread that sets them.
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)


def choose_devices(device: str) -> list[torch.device]:
    present = torch.cuda.device_count()
    numbers = [0][:present] if device == "auto" else parse_device(device)
    check_gpus(numbers, present)
    return [torch.device("cuda", number) for number in numbers] or [torch.device("cpu")]


def open_model(
    folder: Path, settings: WorkerSettings, devices: list[torch.device], threads: int = 1
) -> tuple[Checkpoint, LoadOptions, Adapter | None]:
    """Raise every refusal that needs no weights, and return what `load_from` takes."""
    kernel_dir = Path(settings.kernel_dir).expanduser()
    options = LoadOptions(
        device=devices[0],
        more_devices=tuple(devices[1:]),
        memory_fraction=settings.memory_fraction,
        kernel_dir=kernel_dir,
        dtype=settings.dtype,
        kernels=settings.kernels,
        threads=threads,
        quantize=settings.quantize or "",
    )
    base = base_of(folder)
    with refusals_explained(settings):
        checkpoint = open_checkpoint(base.folder if base else folder)
        adapter = Adapter(folder) if base else None
        prepare(checkpoint, options, adapter)
        if (settings.context or 0) > (most := context_length(checkpoint.config)):
            beyond = f"--context {settings.context} is beyond the model's {most}"
            if has_longrope(checkpoint.config):
                raise NeedsOtherEngineError(f"{beyond}, its short LongRoPE context")
            raise StartError(beyond)
    return checkpoint, options, adapter


def prepare_model(
    folder: Path, settings: WorkerSettings, devices: list[torch.device], threads: int
) -> tuple[Prepared, Callable[[], object] | None]:
    """Load a model. Unless it came from its snapshot, also return how to save one."""
    if devices == [CPU] and (found := Snapshot(folder, settings).load(threads)):
        name = replace(found.description.name, id=settings.served_name)
        return found._replace(description=replace(found.description, name=name)), None
    opened = open_model(folder, settings, devices, threads)
    fetch_weights(settings.model, folder)
    snapshot = Snapshot(folder, settings)
    with refusals_explained(settings):
        loaded = load_exactly(partial(load_from, *opened))
    if reason := _slow_on_gpu(loaded.model):
        log.warning("%s will be slow here, as %s; try an outside --engine", settings.model, reason)
    loaded = replace(loaded, context_length=settings.context or loaded.context_length)
    snapshot.accept(loaded)
    prepared = Prepared(loaded, _describe(folder, settings, loaded), {})
    return prepared, partial(snapshot.save, prepared)


def _describe(folder: Path, settings: WorkerSettings, loaded: LoadedModel) -> Description:
    if folder.is_file():
        model = describe_gguf(folder, settings.served_name)
    else:
        model = describe_model(folder, settings.served_name, loaded.vocabulary_size)
    if not settings.quantize:
        return model
    return replace(model, identity=replace(model.identity, quantization=LABELS[settings.quantize]))


def add_draft_model(
    loaded: LoadedModel, tokenizer: Tokenizer, settings: WorkerSettings, threads: int
) -> tuple[LoadedModel, Speculation]:
    """Load --draft-model as any other model. Return both models' sizes, and how to draft."""
    own = replace(settings, model=settings.draft_model, name=None, revision=None, context=None)
    try:
        files = find_model(own.model)
        (draft, described, _), save = prepare_model(
            files, own, [loaded.model.kernels.device], threads
        )
        its_tokenizer = Tokenizer.from_str(described.identity.tokenizer)
    except StartError as error:
        # No other engine would draft for this one.
        raise StartError(f"--draft-model: {error}") from error
    drafting.check_vocabulary(tokenizer, its_tokenizer, settings)
    if save:
        save()
    log.info("Drafting with %s, %s of weights", own.model, in_units(draft.weights_bytes))
    shard, *others = loaded.shards
    weights = shard.weights_bytes + draft.weights_bytes
    both = Shard(shard.device, weights, shard.kv.with_draft(draft.kv))
    shared_ids = min(loaded.vocabulary_size, draft.vocabulary_size)
    small = DraftModel(draft.model, draft.context_length, shared_ids)
    with_graphs = draft.model if draft.model.name == "fused" else None
    return replace(loaded, shards=(both, *others), draft=with_graphs), Speculation(small)


@contextlib.contextmanager
def refusals_explained(settings: WorkerSettings) -> Iterator[None]:
    """Turn a loader's refusal into one line. Its cause tells whether another engine would do."""
    try:
        yield
    except NeedsOtherEngineError as error:
        raise StartError(f"the built-in engine cannot serve {settings.model}: {error}") from error
    except UnsupportedModelError as error:
        raise StartError(f"cannot serve {settings.model}: {error}") from error


def _slow_on_gpu(model: Model) -> str | None:
    if model.kernels.device.type != "cuda":
        return None
    if model.name != "fused":
        return "its layers run through Python at every token"
    return None if model.kernels.name.endswith("graphs") else "it runs without CUDA graphs"
