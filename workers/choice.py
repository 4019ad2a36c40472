"""Choosing the engine of `--engine auto`, from the options, the model's files and the open jobs."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.models.registry import Registry
from tokenspool.workers.checkpoints.gguf.files import is_gguf
from tokenspool.workers.engine.loading.errors import NeedsOtherEngineError

OUTSIDE_OPTIONS = ("adapter", "engine_args")
BUILTIN_OPTIONS = ("quantize", "draft_model", "kernels")
# A self-check that advises this has failed because of --dtype, which another engine would hide.
PRECISION_CURE = "--dtype float32"


class Choice(NamedTuple):
    settings: WorkerSettings  # with the engine's name in place of `auto`
    reason: str
    is_optional: bool = False  # The built-in engine would do in place of this outside one.

    def __str__(self) -> str:
        engine = (
            "the built-in engine" if self.settings.engine == "builtin" else self.settings.engine
        )
        return f"Chose {engine} for {self.settings.served_name}, as {self.reason}"


def choose_by_options(settings: WorkerSettings) -> Choice | None:
    """Choose an outside engine if an option needs one. This reads no file and imports no torch."""
    if settings.engine == "auto" and (given := settings.given(OUTSIDE_OPTIONS)):
        return Choice(replace(settings, engine=_outside_for(settings)), f"{given[0]} needs it")
    return None


def choose_engine(settings: WorkerSettings, files: Path, kept: str | None = None) -> Choice:
    """Settle `--engine auto`. It imports torch, and neither reads weights nor installs anything.

    `files` is what `find_model` gave, and `kept` what `engine_of_open_jobs` did.
    """
    from tokenspool.workers.checkpoints.files import is_adapter

    if choice := choose_by_options(settings):
        return choice
    try:
        slowness = _slowness(settings, files)
    except StartError as error:
        return choose_after_refusal(settings, files, error, kept)
    builtin, outside = replace(settings, engine="builtin"), _outside_for(settings)
    if given := _needing_builtin(settings):
        return Choice(builtin, f"{given[0]} needs it")
    if kept == outside:
        return Choice(_on_outside(settings, files), "jobs that it accepted are still open")
    if not slowness:
        return Choice(builtin, "it is made for this kind of model")
    if kept == "builtin" or is_adapter(files):
        return Choice(
            builtin, "jobs that it accepted are still open" if kept else "it is an adapter"
        )

    from tokenspool.workers.outside.engines.registry import ENGINES

    if not ENGINES[outside].launcher.find(settings.device):
        return Choice(builtin, f"{outside} is not installed; {slowness}, so try --engine {outside}")
    return Choice(_on_outside(settings, files), f"it is installed and {slowness}", True)


def choose_after_refusal(
    settings: WorkerSettings, files: Path, error: StartError, kept: str | None = None
) -> Choice:
    """Choose the engine for a model that the built-in one has refused, or raise why there is none.

    Some refusals come only with the weights, such as that of the self-check.
    """
    from tokenspool.workers.checkpoints.files import is_adapter
    from tokenspool.workers.checkpoints.task import task_of

    refusal, outside = error.__cause__, _outside_for(settings)
    if not isinstance(refusal, NeedsOtherEngineError) or PRECISION_CURE in str(refusal):
        raise error
    if (task := task_of(settings, files)) == "rerank":  # No outside engine reranks.
        raise error
    if given := ["--engine builtin"] * (settings.engine == "builtin") + _needing_builtin(settings):
        raise StartError(f"{error}; without {' and '.join(given)}, {outside} takes it") from error
    # Only a checkpoint that generates has one identity on every engine.
    if kept == "builtin" and (files.is_file() or is_adapter(files) or task == "embed"):
        raise StartError(
            f"{error}. Its open jobs can run on no other engine: serve them as before, or give"
            f" --engine {outside}, which fails them after ten minutes"
        ) from error
    return Choice(_on_outside(settings, files), f"the built-in engine cannot serve it: {refusal}")


def engine_of_open_jobs(registry: Registry, name: str) -> str | None:
    """Return the one engine that a name's waiting and running jobs were accepted for, if any.

    On another, they may be of another identity, or use a field that it lacks.
    """
    if not (listing := registry.catalog().models.get(name)):
        return None
    engines = {offer.engine for offer in listing.offers}
    is_open = listing.queued or any(
        w.running for w in registry.workers() if w.queue == listing.queue
    )
    return engines.pop() if is_open and len(engines) == 1 else None


def _slowness(settings: WorkerSettings, files: Path) -> str | None:
    """Say why the built-in engine would be slow, if so. Raise its refusal if it cannot run."""
    from tokenspool.workers.checkpoints.task import task_of

    if task_of(settings, files) != "generate":
        from tokenspool.workers.engine.loading.opening import refusals_explained
        from tokenspool.workers.pooling.encoder import read_config

        with refusals_explained(settings):
            read_config(files)
        return None

    from tokenspool.workers.engine.loading.opening import CPU, choose_devices, open_model
    from tokenspool.workers.engine.loading.snapshot import Snapshot
    from tokenspool.workers.engine.models.fused import can_fuse

    if (devices := choose_devices(settings.device)) == [CPU] and Snapshot(files, settings).exists():
        return None
    config = open_model(files, settings, devices)[0].config
    return None if can_fuse(config) else f"'{config.model_type}' has no fused forward pass"


def _outside_for(settings: WorkerSettings) -> str:
    return "llama-server" if is_gguf(settings.model) else "vllm"


def _needing_builtin(settings: WorkerSettings) -> list[str]:
    """List the given options that this model's outside engine does not have."""
    return settings.given([*BUILTIN_OPTIONS, *["kv_tokens"] * (_outside_for(settings) == "vllm")])


def _on_outside(settings: WorkerSettings, files: Path) -> WorkerSettings:
    """Move the model to its outside engine, which takes an adapter apart from its base."""
    from tokenspool.workers.checkpoints.files import base_of

    settings = replace(settings, engine=_outside_for(settings))
    if not (base := base_of(files)):
        return settings
    name, adapter = settings.served_name, f"{settings.served_name}={files.absolute()}"
    return replace(
        settings, model=base.model, revision=base.revision, name=name, adapter=(adapter,)
    )
