"""Getting a model ready to load, in a fork: its devices, its engine and its files."""

import contextlib
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tokenspool import __version__
from tokenspool.commands.server.up.allowed import check_source
from tokenspool.commands.server.up.devices import ModelPlan, place_workers
from tokenspool.commands.server.up.engine import check_engine, install_engine
from tokenspool.commands.server.up.fork_server import Tell
from tokenspool.commands.server.up.memory import Need, estimate_need
from tokenspool.errors import StartError
from tokenspool.tasks.config.logs import configure_logging
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers.checkpoints.adapters import adapters_of
from tokenspool.workers.checkpoints.gguf.header import parts_of
from tokenspool.workers.choice import choose_engine
from tokenspool.workers.engine.loading.adapter_config import AdapterConfig
from tokenspool.workers.hardware import has_gpu_driver

log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    plans: list[ModelPlan]  # one for each replica, on one revision
    size_bytes: int
    stamp: str  # a digest of its options and files
    has_fallback: bool  # The built-in engine would do in place of the outside one.
    downloads: list[Path]  # its files in the hub's cache, which a worker would fetch if they went


def prepare(
    tell: Tell, plans: Sequence[ModelPlan], kept: str | None, folders: Sequence[Path] | None
) -> Prepared:
    """Prepare the tables of one name, and tell the progress of each download.

    `kept` is the engine of its open jobs. Of this machine's folders it reads only `folders`, unless
    that is None.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    from tokenspool.workers.checkpoints.download import progress_to

    first, cache = plans[0].settings, Path(HF_HUB_CACHE).resolve()
    configure_logging("worker", first.log_level, first.log_format)
    replicas, files, has_fallback = [], set[Path](), False
    with progress_to(tell):
        for plan in plans:
            if folders is not None:
                _check_sources(plan.settings, folders)
            settings, is_optional = _choose(plan, kept)
            own = place_workers(plan._replace(settings=settings), _count_gpus)
            revision, fetched = _fetch(settings)
            if folders is not None:
                _check_indexes(replace(settings, revision=revision))
            for each in own:
                install_engine(each.settings)
                replicas.append(each._replace(settings=replace(each.settings, revision=revision)))
            files |= set(fetched)
            has_fallback |= is_optional
    facts = sorted((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files)
    options = [replace(each.settings, redis_url="", log_level="") for each in replicas]
    stamp = hashlib.sha256(repr((__version__, options, facts)).encode()).hexdigest()[:24]
    downloads = sorted(file for file in files if file.resolve().is_relative_to(cache))
    return Prepared(replicas, sum(size for _, size, _ in facts), stamp, has_fallback, downloads)


def measure(_: Tell, plans: Sequence[ModelPlan]) -> list[Need | None]:
    """Size each replica from its config. One that cannot be sized is left to its load."""
    needs: list[Need | None] = [None] * len(plans)
    for index, plan in enumerate(plans):
        with contextlib.suppress(StartError):
            needs[index] = estimate_need(plan.settings)
    return needs


def _choose(plan: ModelPlan, kept: str | None) -> tuple[WorkerSettings, bool]:
    """Take an outside engine if one is needed. `auto` stays where the built-in one is to try."""
    from tokenspool.workers.checkpoints.files import find_model

    settings = check_engine(plan.settings)
    if settings.is_outside:
        return settings, False
    placed = place_workers(plan, _count_gpus)[0].settings
    choice = choose_engine(placed, find_model(settings.model, settings.revision), kept)
    if settings.engine == "auto":
        log.info("%s", choice)
    if not choice.settings.is_outside or settings.engine == "builtin":
        return settings, False
    chosen = replace(choice.settings, device=settings.device, concurrency=settings.concurrency)
    return check_engine(chosen), choice.is_optional


def _fetch(settings: WorkerSettings) -> tuple[str | None, list[Path]]:
    """Download a model. Return its commit, by which no load asks the hub, and its files."""
    from tokenspool.workers.checkpoints.files import base_of, fetch_weights, find_model

    if settings.engine_url:
        return settings.revision, []
    found = find_model(settings.model, settings.revision)
    try:
        if "load-format" not in settings.engine_args.replace("_", "-"):
            fetch_weights(settings.model, found)
    except StartError as error:
        # An outside engine knows more forms of weights than we do, and fetches those itself.
        if error.__cause__ or not settings.is_outside:
            raise
    files = parts_of(found) if found.is_file() else [*found.glob("*")]
    if base := None if found.is_file() else base_of(found):
        files += base.folder.glob("*")
    if settings.draft_model and settings.speculate != "off":
        fetch_weights(settings.draft_model, find_model(settings.draft_model))
    commits = [each.name for each in (found, *found.parents) if each.parent.name == "snapshots"]
    is_on_hub = commits and not Path(settings.model).expanduser().exists()
    return commits[0] if is_on_hub else settings.revision, [f for f in files if f.is_file()]


def _check_sources(settings: WorkerSettings, folders: Sequence[Path]) -> None:
    from tokenspool.workers.checkpoints.files import find_config, is_adapter
    from tokenspool.workers.checkpoints.gguf.files import is_gguf

    models = _revisions(settings)
    for source in (*models, *adapters_of(settings).values()):
        check_source(source, folders)
    for model, revision in models.items():
        # An adapter's files name its base, which must not lead anywhere else either.
        if not is_gguf(model) and is_adapter(folder := find_config(model, revision)):
            base = AdapterConfig.read(folder).base
            is_beside = not Path(base).is_dir() and (folder / base).is_dir()
            check_source(str(folder / base) if is_beside else base, folders)


def _check_indexes(settings: WorkerSettings) -> None:
    """Refuse an index of weights that names a file outside its folder, which a loader reads."""
    from tokenspool.workers.checkpoints.files import base_of, find_config, shards_in
    from tokenspool.workers.checkpoints.gguf.files import is_gguf

    for model, revision in _revisions(settings).items():
        if is_gguf(model):
            continue
        base = base_of(folder := find_config(model, revision))
        for index in (base.folder if base else folder).rglob("*.index.json"):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
                for shard in shards_in(index):
                    if (
                        not shard.is_relative_to(index.parent)
                        or ".." in shard.parts[len(index.parts) - 1 :]
                    ):
                        raise StartError(f"its {index.name} names a file outside its folder")


def _revisions(settings: WorkerSettings) -> dict[str, str | None]:
    draft: dict[str, str | None] = {settings.draft_model: None} if settings.draft_model else {}
    return draft | {settings.model: settings.revision}


def _count_gpus() -> int:
    if not has_gpu_driver():
        return 0
    import torch

    return torch.cuda.device_count()
