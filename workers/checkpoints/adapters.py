"""LoRA adapters of an outside engine: finding their files, and each one's identity."""

import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tokenspool.errors import StartError, first_line
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.models.model import Model
from tokenspool.workers.checkpoints.gguf.header import read_metadata
from tokenspool.workers.engine.loading.adapter_config import ADAPTER_CONFIG, WEIGHTS_FILES

MAX_ADAPTERS = 32
PEFT_TEMPLATE = "chat_template.jinja"


class PeftAdapter(NamedTuple):
    folder: Path
    weights: Path
    rank: int


def adapters_of(settings: WorkerSettings) -> dict[str, str]:
    """Return each adapter's path by its name."""
    return {name: path for name, _, path in (each.partition("=") for each in settings.adapter)}


def check_adapters(settings: WorkerSettings) -> None:
    names = [each.partition("=")[0] for each in settings.adapter]
    if names and settings.engine == "builtin":
        raise StartError(
            "--adapter needs an outside engine; the built-in one serves one adapter, whose folder"
            " is given as --model"
        )
    if len(names) > MAX_ADAPTERS:
        raise StartError(f"there are {len(names)} adapters, and the limit is {MAX_ADAPTERS}")
    if twice := [name for name in names if names.count(name) > 1]:
        raise StartError(f"two models are named {twice[0]}; give each adapter a name of its own")


def own_adapter(settings: WorkerSettings) -> str | None:
    """Return the path of the one adapter that this worker serves, if it is named for one."""
    return adapters_of(settings).get(settings.served_name)


def one_for_each_name(settings: WorkerSettings) -> list[WorkerSettings]:
    """Return the settings of a worker for the base model, and of one for each adapter."""
    adapters = adapters_of(settings)
    base = [] if settings.served_name in adapters else [replace(settings, adapter=())]
    # Each knows only its own adapter, or it would start workers for the others in turn.
    return base + [replace(settings, name=n, adapter=(f"{n}={p}",)) for n, p in adapters.items()]


def apply_adapter(base: Model, settings: WorkerSettings) -> tuple[Model, WorkerSettings]:
    """Return the model that a worker's adapter makes, and the settings that ask its engine for it.

    A worker that is not named for an adapter keeps both as they are.
    """
    if not (path := own_adapter(settings)):
        return base, settings
    # Supervisors import this module, and have no other use for the hub's client.
    from tokenspool.workers.checkpoints.digests import digest_files

    name = base.name
    if settings.engine == "vllm":
        adapter = find_peft_adapter(name.id, path)
        files, engine_model = [adapter.folder / ADAPTER_CONFIG, adapter.weights], name.id
        if (template := adapter.folder / PEFT_TEMPLATE).is_file():
            name = replace(name, chat_template=template.read_text("utf-8", errors="replace"))
    else:
        files = [find_gguf_adapter(name.id, path)]
        engine_model = str(files[0])
    model = Model(name, replace(base.identity, adapter=digest_files(files)))
    return model, replace(settings, engine_model=engine_model)


def find_peft_adapter(name: str, path: str) -> PeftAdapter:
    """`path` is a folder, or a name on the hub."""
    folder = Path(path).expanduser()
    if not (folder.exists() or path.startswith((".", "/", "~"))):
        folder = _download(name, path)
    weights = [folder / each for each in WEIGHTS_FILES if (folder / each).is_file()]
    if not (weights and (folder / ADAPTER_CONFIG).is_file()):
        raise StartError(
            f"the adapter {name}: {path} is not a folder with {ADAPTER_CONFIG} and its weights"
        )
    try:
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        rank = int(max([config["r"], *(config.get("rank_pattern") or {}).values()]))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartError(f"the adapter {name}: its {ADAPTER_CONFIG} gives no LoRA rank") from error
    return PeftAdapter(folder.absolute(), weights[0], rank)


def find_gguf_adapter(name: str, path: str) -> Path:
    file = Path(path).expanduser()
    if file.is_dir():
        raise StartError(
            f"the adapter {name}: llama-server needs a GGUF file, not the folder {path};"
            " llama.cpp's convert_lora_to_gguf.py makes one"
        )
    if read_metadata(file).get("general.type") != "adapter":
        raise StartError(f"the adapter {name}: {path} holds a model, not an adapter")
    return file.absolute()


def _download(name: str, repo: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        wanted = [ADAPTER_CONFIG, PEFT_TEMPLATE, *WEIGHTS_FILES]
        return Path(snapshot_download(repo, allow_patterns=wanted))
    except Exception as error:
        raise StartError(
            f"the adapter {name}: {repo} is not a folder here, and could not be downloaded"
            f" from Hugging Face ({first_line(error).rstrip('.')})"
        ) from error
