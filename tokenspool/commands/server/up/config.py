"""The models of a supervisor: its command line's, those of `up --config`, and added ones."""

import json
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from tokenspool.commands.server.up.allowed import is_vouched_for
from tokenspool.commands.server.up.devices import ModelPlan
from tokenspool.commands.server.up.settings import OnDemandSettings, UpSettings
from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.models.options import MAX_MODELS, check_for_callers, parse_options
from tokenspool.workers.checkpoints.adapters import one_for_each_name, own_adapter

MAX_CONFIG_BYTES = 2**20
# An added model takes these from the command line. The others there were meant for one model.
OF_THE_MACHINE = (
    "redis_url",
    "log_level",
    "log_format",
    "lease",
    "allow_data_loss",
    "threads",
    "step_timeout",
    "load_timeout",
    "kernels",
    "kernel_dir",
    "snapshot_space",
    "celery_events",
)


@dataclass(frozen=True)
class ModelList:
    plans: Sequence[ModelPlan]
    shared: ModelPlan  # the command line's
    data_dir: Path
    folders: Sequence[Path] = ()  # the folders from which added models may be read

    @classmethod
    def of(cls, worker: WorkerSettings, up: UpSettings, on_demand: OnDemandSettings) -> Self:
        """Make the list that a command line gives."""
        shared = ModelPlan(worker, worker.device if up.devices == "auto" else up.devices)
        if on_demand.keep_alive is not None:
            shared = shared._replace(keep_alive=on_demand.keep_alive)
        folders = [Path(each).expanduser().absolute() for each in on_demand.model_dir]
        if missing := [each for each in folders if not each.is_dir()]:
            raise StartError(f"--model-dir {missing[0]} is not a folder")
        if up.config and (given := worker.given(("model", "name", "revision", "adapter"))):
            flag = given[0]
            raise StartError(f"with --config, {flag[2:]} goes in a [[model]] table, not in {flag}")
        plans = read_config(Path(up.config).expanduser(), shared) if up.config else [shared]
        return cls(plans, shared, up.folder, folders)

    @property
    def memory_fraction(self) -> float:
        return self.shared.settings.memory_fraction

    def on_redis(self, url: str) -> Self:
        shared, *plans = (
            each._replace(settings=replace(each.settings, redis_url=url))
            for each in (self.shared, *self.plans)
        )
        return replace(self, plans=plans, shared=shared)

    def by_name(self) -> list[list[ModelPlan]]:
        """Group the plans by their name, with the default first."""
        grouped: dict[str, list[ModelPlan]] = {}
        for plan in sorted(self.plans, key=lambda each: not each.is_default):
            grouped.setdefault(plan.settings.served_name, []).append(plan)
        return list(grouped.values())

    def plan_for(self, stored: str) -> tuple[ModelPlan, Sequence[Path] | None]:
        """Return an added model's plan, and the folders that it may read, or None for all."""
        options = parse_options(json.loads(stored))
        is_operators = is_vouched_for(stored, self.data_dir)
        if not is_operators:
            check_for_callers(options)
        settings = WorkerSettings(**{k: getattr(self.shared.settings, k) for k in OF_THE_MACHINE})
        plan = _with_options(self.shared._replace(settings=settings), options)
        return plan, None if is_operators else self.folders


def read_config(file: Path, shared: ModelPlan) -> list[ModelPlan]:
    """Return each table's plan. What a table leaves out is as in `shared`, the command line's."""
    tables = _read_tables(file)
    plans = []
    for number, table in enumerate(tables, 1):
        try:
            plans.append(_plan(table, shared, file.parent))
        except (ValueError, StartError) as error:
            raise StartError(f"{file}, [[model]] number {number}: {error}") from error
    sources: dict[str, tuple[str | None, ...]] = {}
    for each in (each for plan in plans for each in one_for_each_name(plan.settings)):
        source = (each.model, each.revision, own_adapter(each))
        if sources.setdefault(each.served_name, source) != source:
            raise StartError(f"{file}: two models are named {each.served_name}; give each a name")
    if len(defaults := {plan.settings.served_name for plan in plans if plan.is_default}) > 1:
        raise StartError(f"{file}: only one can be the default of {', '.join(sorted(defaults))}")
    return plans


def _read_tables(file: Path) -> list[dict[str, Any]]:
    try:
        with file.open("rb") as opened:
            content = opened.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise StartError(f"{file} is over {MAX_CONFIG_BYTES:,} bytes, so it is no config")
        # Windows editors and PowerShell start a file with a byte order mark.
        is_utf16 = content[:2] in (b"\xff\xfe", b"\xfe\xff")
        config = tomllib.loads(content.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except OSError as error:
        raise StartError(f"cannot read {file}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise StartError(f"{file} is not TOML: {error}") from error
    tables = config.pop("model", None)
    tables = [tables] if isinstance(tables, dict) else tables
    if not (isinstance(tables, list) and tables and all(isinstance(t, dict) for t in tables)):
        raise StartError(f'{file} needs a table for each model: [[model]], then model = "NAME"')
    if config:
        raise StartError(
            f"{file} has {next(iter(config))!r} outside a [[model]] table; what holds for all"
            " models, or for the API, goes on the command line"
        )
    if len(tables) > MAX_MODELS:
        raise StartError(f"{file} has {len(tables)} models, and the limit is {MAX_MODELS}")
    return tables


def with_paths_from(folder: Path, options: dict[str, Any]) -> dict[str, Any]:
    """Make those names absolute that are folders or files in `folder`. The model keeps its name."""

    def find(name: str) -> str:
        return str(local.absolute()) if (local := folder / name).exists() else name

    found = {key: find(options[key]) for key in ("model", "draft_model") if options.get(key)}
    if "adapter" in options:
        pairs = (each.split("=", 1) for each in options["adapter"])
        options = options | {"adapter": tuple(f"{name}={find(path)}" for name, path in pairs)}
    name = {"name": options["model"]} if (folder / options["model"]).exists() else {}
    return name | options | found


def _plan(table: dict[str, Any], shared: ModelPlan, folder: Path) -> ModelPlan:
    if not isinstance(is_default := table.pop("default", False), bool):
        raise ValueError(f"default is {is_default!r}, not true or false")
    # A folder or a GGUF file is looked for beside the file, wherever `up` is started.
    options = with_paths_from(folder, parse_options(table))
    return _with_options(shared._replace(is_default=is_default), options)


def _with_options(shared: ModelPlan, options: dict[str, Any]) -> ModelPlan:
    own = {key: options[key] for key in ("devices", "keep_alive") if key in options}
    settings = replace(shared.settings, **{k: v for k, v in options.items() if k not in own})
    return shared._replace(settings=settings, fraction=options.get("memory_fraction"), **own)
