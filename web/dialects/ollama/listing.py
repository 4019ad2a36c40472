"""Models as /api/tags, /api/ps and /api/show describe them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from typing_extensions import TypedDict

from tokenspool.tasks.models.catalog import Listing, short_name
from tokenspool.tasks.models.model import Summary
from tokenspool.tasks.models.status import Status
from tokenspool.web.dialects.ollama.infill import infill_markers
from tokenspool.web.dialects.ollama.names import tagged
from tokenspool.web.dialects.ollama.request import thinks
from tokenspool.web.dialects.ollama.wire import timestamp
from tokenspool.web.http.services.models import ServedModel

# Ollama's command shows a time this far off as "Forever".
NEVER = "2262-01-01T00:00:00Z"
TASK_NAMES = {"generate": "completion", "embed": "embedding"}
OPTION_NAMES = {"repetition_penalty": "repeat_penalty"}


class OllamaDetailsJson(TypedDict):
    """What is not known is empty."""

    parent_model: str
    format: str
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str


class OllamaModelJson(TypedDict):
    name: str
    model: str
    digest: str
    size: int
    details: OllamaDetailsJson


class OllamaTagJson(OllamaModelJson):
    modified_at: str


class OllamaLoadedJson(OllamaModelJson):
    expires_at: str
    size_vram: int
    context_length: int


class OllamaShowJson(TypedDict):
    modelfile: str
    parameters: str
    template: str
    details: OllamaDetailsJson
    model_info: dict[str, Any]
    capabilities: list[str]
    modified_at: str


@dataclass(frozen=True)
class Described:
    listing: Listing
    status: Status
    summary: Summary
    reports: Sequence[dict[str, Any]]  # of its live workers

    def as_tag(self) -> OllamaTagJson:
        weights = max((each.get("weights_bytes", 0) for each in self.reports), default=0)
        shown = self._shown(self.status.size_bytes or weights)
        return {**shown, "modified_at": timestamp(self.listing.served_at)}

    def as_loaded(self) -> OllamaLoadedJson:
        status = self.status
        on_gpus = status.gpu_bytes or self._total("gpu_bytes")
        held = self._total("weights_bytes") + self._total("kv_bytes")
        return {
            # The command takes what is beyond size_vram for layers that run on the CPU.
            **self._shown(on_gpus or status.memory_bytes or held),
            "expires_at": timestamp(status.unloads_at) if status.unloads_at else NEVER,
            "size_vram": on_gpus,
            "context_length": self.listing.context_length,
        }

    def in_full(self, model: ServedModel) -> OllamaShowJson:
        family, template = self.summary.get("family") or "unknown", model.name.chat_template or ""
        defaults = [f"{OPTION_NAMES.get(k, k)} {v}" for k, v in model.name.defaults.items()]
        info = {
            "general.architecture": family,
            "general.basename": short_name(self.listing.name),
            "general.parameter_count": self.summary.get("parameters"),
            f"{family}.context_length": model.context_length,
            f"{family}.embedding_length": self.listing.dimensions or self.summary.get("width"),
            f"{family}.vocab_size": model.identity.vocabulary_size,
        }
        return {
            "modelfile": f"FROM {self.listing.name}\n"
            + "".join(f"PARAMETER {d}\n" for d in defaults),
            "parameters": "\n".join(defaults),
            "template": template if isinstance(template, str) else template.get("default", ""),
            "details": self._details(),
            "model_info": {name: value for name, value in info.items() if value},
            "capabilities": _capabilities(model),
            "modified_at": timestamp(self.listing.served_at),
        }

    def _shown(self, size: int) -> OllamaModelJson:
        name, digest = tagged(self.listing.name), digest_of(self.listing.queue)
        return {
            "name": name,
            "model": name,
            "digest": digest,
            "size": size,
            "details": self._details(),
        }

    def _details(self) -> OllamaDetailsJson:
        family, count = self.summary.get("family", ""), self.summary.get("parameters")
        return {
            "parent_model": "",
            "format": self.summary.get("format", ""),
            "family": family,
            "families": [family] if family else [],
            "parameter_size": _parameter_size(count) if count else "",
            "quantization_level": self.summary.get("precision", ""),
        }

    def _total(self, fact: str) -> int:
        return sum(each.get(fact, 0) for each in self.reports)


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _parameter_size(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"


def _capabilities(model: ServedModel) -> list[str]:
    task = model.identity.task
    if task != "generate":
        return [TASK_NAMES.get(task, task)]
    # A model whose template has no tools is told about them in its prompt.
    has = {
        "tools": model.name.chat_template,
        "vision": model.name.vision,
        "insert": infill_markers(model),
        "thinking": thinks(model),
    }
    return [TASK_NAMES[task], *(name for name, is_able in has.items() if is_able)]
