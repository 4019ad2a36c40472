"""Finding a model's files, in a folder or on the hub, and telling one revision from another.

A model is a checkpoint, a GGUF file, or a PEFT adapter that names the checkpoint it was trained on.
"""

import contextlib
import json
import shlex
from collections.abc import Iterable
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import (
    hf_hub_download,
    list_repo_files,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
)
from huggingface_hub.utils.tqdm import disable_progress_bars

from tokenspool.errors import StartError, first_line
from tokenspool.workers.checkpoints.digests import digest_files, digest_parts, sha256
from tokenspool.workers.checkpoints.download import download_snapshot
from tokenspool.workers.checkpoints.gguf.files import find_gguf, is_gguf
from tokenspool.workers.checkpoints.gguf.header import MAGIC
from tokenspool.workers.engine.loading import adapter_config
from tokenspool.workers.engine.loading.adapter_config import ADAPTER_CONFIG, AdapterConfig
from tokenspool.workers.pooling.recipe import MODULES_FILE, SETTINGS_FILE

SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
# Mistral's own runtime reads these. They hold the same weights as the files beside them.
COPIES = "consolidated*"
NOT_NEEDED = ["onnx/*", "original/*", "coreml/*", "metal/*", "runs/*", COPIES]
WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
USUAL_GGUF = "Q4_K_M"


class Base(NamedTuple):
    """The checkpoint under an adapter."""

    model: str
    revision: str | None
    folder: Path


def find_model(model: str, revision: str | None = None) -> Path:
    """Return a GGUF model's first file, or else what `find_config` does."""
    if is_gguf(model) and _may_be_gguf(Path(model).expanduser()):
        return find_gguf(model, revision)
    return find_config(model, revision)


def find_config(model: str, revision: str | None = None) -> Path:
    """Fetch only the configs and return their folder, since the weights may be of no use.

    An adapter is small, and is fetched whole.
    """
    folder = Path(model).expanduser()
    if folder.is_dir():
        _refuse_adapter_beside_weights(model, folder)
        if (folder / "config.json").is_file() or is_adapter(folder):
            return folder
        _ask_for_one_gguf(model, (file.name for file in folder.glob("*")), "/")
        raise StartError(f"the folder {model} has no config.json, so it is not a model")
    if folder.exists() or model.startswith((".", "/", "~")):
        raise StartError(f"the model {model} is not a folder; give one with a config.json in it")
    return _find_on_hub(model, revision)


def fetch_weights(model: str, folder: Path) -> None:
    """Complete the folder that `find_model` gave. The hub's client draws the progress bar."""
    if folder.is_file():
        return  # GGUF, which came whole
    if base := base_of(folder):
        model, _, folder = base
    from_hub = not Path(model).expanduser().is_dir()
    for pattern in WEIGHTS:
        try:
            if from_hub:
                _download(model, folder, [*SMALL_FILES, pattern], NOT_NEEDED)
        except StartError as error:
            # If the hub is unreachable, a cached copy that has all its weights is enough.
            if _answer_in(error) or not weights_in(folder) or _missing_weights(folder):
                raise
        if missing := _missing_weights(folder):
            raise StartError(f"the model {model} lacks {missing}")
        if weights_in(folder):
            return
    raise StartError(f"the model {model} has no weights: no {' and no '.join(WEIGHTS)}")


def fetch_if_possible(model: str, folder: Path, wanted: list[str]) -> None:
    """Add files from the hub to a model's folder. If it is unreachable, the cache has to do."""
    if not Path(model).expanduser().is_dir():
        with contextlib.suppress(StartError), disable_progress_bars():
            _download(model, folder, wanted, NOT_NEEDED)


def has_weights(folder: Path) -> bool:
    return bool(weights_in(folder)) and not _missing_weights(folder)


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def base_of(folder: Path) -> Base | None:
    """Find the config of an adapter's checkpoint. Return None if the folder is no adapter."""
    if not is_adapter(folder):
        return None
    config = AdapterConfig.read(folder)
    return _find_base(folder, config.base, config.revision)


def find_file(folder: Path, name: str) -> Path:
    """Return where a model's file would be: an adapter takes what it lacks from its base."""
    base = None if (folder / name).exists() else base_of(folder)
    return (base.folder if base else folder) / name


def tokenizer_folder(folder: Path) -> Path:
    has_own = any((folder / name).exists() for name in TOKENIZER_FILES)
    base = None if has_own else base_of(folder)
    return base.folder if base else folder


def revision_of(folder: Path) -> str:
    """Digest the configuration and the weights, the same wherever they are kept."""
    if not (base := base_of(folder)):
        return digest_files([folder / "config.json", *weights_in(folder)])
    weights = sha256(adapter_config.weights_file(folder))
    return digest_parts(
        [revision_of(base.folder), AdapterConfig.read(folder).arithmetic(), weights]
    )


@cache  # so that a branch which moves cannot give one worker two bases
def _find_base(adapter: Path, model: str, revision: str | None) -> Base:
    # PEFT records the path as it was typed, so it may be relative to either.
    if not Path(model).is_dir() and (adapter / model).is_dir():
        model = str(adapter / model)
    try:
        folder = find_config(model, revision)
        if is_adapter(folder):
            raise StartError(f"{model} is an adapter too")
    except StartError as error:
        where = f"base_model_name_or_path in {adapter / ADAPTER_CONFIG}"
        raise StartError(f"the adapter's base is unusable ({where}): {error}") from error
    return Base(model, revision, folder)


def _find_on_hub(model: str, revision: str | None) -> Path:
    try:
        folder = _fetch_either_config(model, revision)
    except GatedRepoError as error:
        raise StartError(
            f"the model {model} is gated; accept its terms and set HF_TOKEN"
        ) from error
    except Exception as error:
        if isinstance(error, EntryNotFoundError) and _answer_in(error):
            _ask_for_one_gguf(model, _list_files(model, revision), ":")
        raise StartError(
            f"the model {model} is not a folder here, and could not be downloaded from Hugging Face"
            f" ({first_line(error.__cause__ or error).rstrip('.')}); check its name"
        ) from error
    # These files tell what kind of model it is. The cache also remembers that a model lacks one.
    for name in (ADAPTER_CONFIG, MODULES_FILE, SETTINGS_FILE):
        if try_to_load_from_cache(model, name, revision=folder.name) is None:
            with contextlib.suppress(Exception):
                hf_hub_download(model, name, revision=folder.name)
    files = [] if weights_in(folder) else _list_files(model, folder.name)
    _refuse_adapter_beside_weights(model, folder, files)
    if ADAPTER_CONFIG in files:
        weights = [name for name in adapter_config.WEIGHTS_FILES if name in files][:1]
        _download(model, folder, [*SMALL_FILES, *weights], ["*/*"])
    return folder


def _refuse_adapter_beside_weights(model: str, folder: Path, on_hub: Iterable[str] = ()) -> None:
    names = [*on_hub, *(file.name for file in folder.glob("*"))]
    if ADAPTER_CONFIG in names and _weights_among(names):
        raise StartError(
            f"the model {model} has both an adapter and full weights, and nothing tells whether"
            " they are merged already; for the weights as they are, give a folder without"
            f" {ADAPTER_CONFIG}, and to merge the adapter, a folder with only its own files"
        )


def _fetch_either_config(model: str, revision: str | None) -> Path:
    try:
        return Path(hf_hub_download(model, "config.json", revision=revision)).parent
    except EntryNotFoundError as error:
        offline = isinstance(error, LocalEntryNotFoundError)
        with contextlib.suppress(EntryNotFoundError):
            file = hf_hub_download(
                model, ADAPTER_CONFIG, revision=revision, local_files_only=offline
            )
            return Path(file).parent
        raise


def _list_files(model: str, revision: str | None) -> list[str]:
    try:
        return list_repo_files(model, revision=revision)
    except Exception:
        return []  # Go by the cache. A later download reports why the hub is unreachable.


def _download(model: str, folder: Path, wanted: list[str], unwanted: list[str]) -> None:
    try:
        download_snapshot(
            model, revision=folder.name, allow_patterns=wanted, ignore_patterns=unwanted
        )
    except Exception as error:
        reason = first_line(error)
        if answer := _answer_in(error):
            response = answer.response
            said = " ".join((answer.server_message or response.reason_phrase).split())
            file = response.request.url.path.rpartition("/")[2]
            reason = f"the hub answered {response.status_code} for {file}: {said}"
        raise StartError(f"cannot download {model}: {reason}") from error


def _answer_in(error: BaseException | None) -> HfHubHTTPError | None:
    """Find the hub's refusal, which its client may have wrapped in an error about the cache."""
    while error and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error if isinstance(error, HfHubHTTPError) else None


def _may_be_gguf(file: Path) -> bool:
    """Tell a file that is meant as GGUF from another, such as a checkpoint's own weights."""
    with contextlib.suppress(OSError), file.open("rb") as content:
        return file.suffix.lower() == ".gguf" or content.read(len(MAGIC)) == MAGIC
    return True


def _ask_for_one_gguf(model: str, names: Iterable[str], separator: str) -> None:
    """Refuse a folder or a repository of GGUF files, with a likely choice among them."""
    files = sorted(name for name in names if name.endswith(".gguf") and "mmproj" not in name)
    if usual := max(files, key=lambda name: USUAL_GGUF in name.upper(), default=None):
        choice = shlex.quote(f"{model.rstrip('/')}{separator}{Path(usual).name}")
        raise StartError(f"the model {model} is in GGUF; choose a file, as in --model {choice}")


def weights_in(folder: Path) -> list[Path]:
    return [folder / name for name in _weights_among(file.name for file in folder.glob("*"))]


def shards_in(index: Path) -> list[Path]:
    """Return the files that a sharded checkpoint's index names."""
    names = set(json.loads(index.read_bytes())["weight_map"].values())
    return [index.parent / name for name in sorted(names)]


def _weights_among(names: Iterable[str]) -> list[str]:
    """Pick the weight files of the preferred format, if they are more than an adapter's."""
    names = sorted(name for name in names if "/" not in name and not fnmatch(name, COPIES))
    for pattern in WEIGHTS:
        found = [name for name in names if fnmatch(name, pattern)]
        if set(found) - set(adapter_config.WEIGHTS_FILES):
            return found
    return []


def _missing_weights(folder: Path) -> str | None:
    """Name a file that a sharded checkpoint needs and does not have."""
    files = weights_in(folder)
    whole = "pytorch_model.bin" if files and files[0].suffix == ".bin" else "model.safetensors"
    index = folder / f"{whole}.index.json"
    if not files or (folder / whole).exists():
        return None
    try:
        return next((file.name for file in shards_in(index) if not file.exists()), None)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        is_sharded = any("-of-" in file.name for file in files)
        return f"a readable {index.name}" if is_sharded else None
