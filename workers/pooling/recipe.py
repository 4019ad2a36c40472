"""How a model makes a text's vector or a pair's score, by the files of sentence-transformers."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from tokenspool.errors import first_line
from tokenspool.workers.engine.loading.errors import UnsupportedModelError

MODULES_FILE = "modules.json"
SETTINGS_FILE = "config_sentence_transformers.json"
MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# Older configs have a flag for each mode. Their vectors are joined in this order.
POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")
POOLED = ("sentence_embedding", "scores")


class Module(NamedTuple):
    """A layer between the pooling and the vector."""

    kind: str
    folder: Path
    config: dict[str, Any]

    @property
    def has_weights(self) -> bool:
        return self.kind in ("Dense", "LayerNorm")

    @property
    def weights(self) -> Path | None:
        files = (self.folder / name for name in MODULE_WEIGHTS if self.has_weights)
        return next((file for file in files if file.is_file()), None)


@dataclass(frozen=True)
class Recipe:
    pooling: tuple[str, ...]  # A reranker has none if its checkpoint has the head that scores.
    modules: tuple[Module, ...] = ()
    max_length: int | None = None
    lowercases: bool = False
    # What goes before a text, by the prompt's name. The default prompt's name is "".
    prompts: dict[str, str] = field(default_factory=dict)
    truncate_dim: int | None = None


def read_recipe(folder: Path, reranks: bool = False) -> Recipe:
    """Read a model's recipe. A plain checkpoint gets the one that the library would give it."""
    try:
        has_modules = (folder / MODULES_FILE).exists()
        if not reranks:
            return _read(folder) if has_modules else _usual(folder)
        recipe = _read(folder, may_lack_pooling=True) if has_modules else Recipe(())
        return replace(recipe, modules=(*recipe.modules, _score_activation(folder)))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        problem = f"its sentence-transformers files are unusable: {first_line(error)}"
        raise UnsupportedModelError(problem) from error


def read_prompts(folder: Path) -> dict[str, str]:
    settings = read_json(folder / SETTINGS_FILE)
    prompts = {name: str(text or "") for name, text in (settings.get("prompts") or {}).items()}
    default = settings.get("default_prompt_name")
    return prompts | ({"": prompts[default]} if default else {})


def _read(folder: Path, may_lack_pooling: bool = False) -> Recipe:
    listed = json.loads((folder / MODULES_FILE).read_bytes())
    first, *rest = modules = [_module(folder, each["type"], each["path"]) for each in listed]
    kinds = [each.kind for each in modules]
    pools = kinds[:2] == ["Transformer", "Pooling"] and set(kinds[2:]) <= set(AFTER_POOLING)
    if not (pools or (may_lack_pooling and kinds == ["Transformer"])):
        raise UnsupportedModelError(
            f"its modules are {', '.join(kinds)}; the built-in engine runs a Transformer, a Pooling"
            f" and then any of {', '.join(AFTER_POOLING)}"
        )
    if first.folder != folder:
        raise UnsupportedModelError(
            f"its Transformer is in a folder of its own, {first.folder.name}"
        )
    own = read_json(min(folder.glob("sentence_*_config.json"), default=folder / "none.json"))
    if "message" in (own.get("modality_config") or ()):
        raise UnsupportedModelError("it puts each text through a chat template")
    pooling, prompts = rest[0].config if pools else {}, read_prompts(folder)
    if pooling.get("include_prompt") is False:
        if prompts.get(""):
            raise UnsupportedModelError("it leaves its default prompt out of the pooling")
        prompts = {}
    return Recipe(
        _pooling_modes(pooling) if pools else (),
        tuple(each for each in rest[1:] if each.kind != "Dropout"),
        own.get("max_seq_length"),
        bool(own.get("do_lower_case")),
        prompts,
        read_json(folder / SETTINGS_FILE).get("truncate_dim"),
    )


def _score_activation(folder: Path) -> Module:
    """Find what a reranker's score goes through last. The library has kept it in three places."""
    config = read_json(folder / "config.json")
    named = (
        read_json(folder / SETTINGS_FILE).get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    return Module("Activation", folder, {"activation_function": named})


def _module(folder: Path, named: str, path: str) -> Module:
    if ".." in Path(path).parts or Path(path).is_absolute():
        raise ValueError(f"the module {path} is outside the model's folder")
    is_known = named.startswith("sentence_transformers.")
    kind = named.rpartition(".")[2] if is_known else named
    config = read_json(folder / path / "config.json") if path else {}
    if kind == "Pooling" and not config:
        raise ValueError(f"{path}/config.json is missing")
    if {config.get(f"module_{end}_name") for end in ("input", "output")} - {None, *POOLED}:
        raise UnsupportedModelError(f"its {kind} module works on tokens, not on the pooled vector")
    return Module(kind, folder / path, config)


def _pooling_modes(config: dict[str, Any]) -> tuple[str, ...]:
    flagged = [mode for mode, flag in POOLING_FLAGS.items() if config.get(flag)]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    if unknown := set(modes) - POOLING_FLAGS.keys():
        raise UnsupportedModelError(f"its pooling, {min(unknown)}, is not known here")
    return modes


def _usual(folder: Path) -> Recipe:
    config = read_json(folder / "config.json")
    is_decoder = (config.get("architectures") or [""])[0].endswith("ForCausalLM")
    return Recipe(("lasttoken" if is_decoder and config.get("is_causal", True) else "mean",))


def read_json(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.exists() else {}
