"""What a pull adds to the list of models, and its progress as Ollama reports one."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NotRequired

from typing_extensions import TypedDict

from tokenspool.tasks.models.catalog import Catalog, UnknownModelError
from tokenspool.tasks.models.options import HUB_NAME
from tokenspool.tasks.models.status import Status
from tokenspool.web.dialects.ollama.listing import digest_of
from tokenspool.web.dialects.ollama.names import LATEST, bare, whole_name
from tokenspool.web.http.request.errors import invalid, quoted

LIBRARY = re.compile(r"(?:https?://)?(?:(?:registry\.)?ollama\.(?:ai|com)|library)/|[^/]*$")
# The file that Ollama takes from a repository of GGUF files, when no tag names another.
USUAL_FILE = ":Q4_K_M"
EXAMPLE = "hf.co/bartowski/Llama-3.2-3B-Instruct-GGUF:Q4_K_M"


class OllamaProgressJson(TypedDict):
    status: str
    digest: NotRequired[str]
    total: NotRequired[int]
    completed: NotRequired[int]


SUCCESS = OllamaProgressJson(status="success")


def plan_pull(catalog: Catalog, asked: str) -> tuple[str, str | None]:
    """Return the model's name here, and its name on the hub, or None if nothing is to be fetched.

    A new model keeps the name that it was pulled by, which clients then look for in the list.
    """
    source, known = bare(asked), None
    with suppress(UnknownModelError):
        known = whole_name(catalog, asked)
    is_on_hub = not LIBRARY.match(source) and HUB_NAME.fullmatch(source)
    if known and not (is_on_hub and known in catalog.added and bare(known) == source):
        return known, None
    if not is_on_hub:
        raise invalid(
            "model",
            f"{quoted(asked)} is no name on the Hugging Face hub, and this server does not pull"
            f" from Ollama's library. Pull hf.co/OWNER/REPO, or a GGUF file, as in {EXAMPLE}."
            " To keep your name, run `tokenspool models add OWNER/REPO:Q4_K_M --name NAME`.",
        )
    has_files = source.lower().endswith("gguf") and ":" not in source
    return known or asked.removesuffix(LATEST), source + USUAL_FILE * has_files


def show_progress(name: str, statuses: Iterable[Status]) -> Iterator[OllamaProgressJson]:
    """Show all of a model's files as one layer, which Ollama's command draws as one bar."""
    digest, size, is_open = digest_of(name), 0, False

    def layer(completed: int) -> OllamaProgressJson:
        title = f"pulling {digest[:12]}"
        return {
            "status": title,
            "digest": f"sha256:{digest}",
            "total": size,
            "completed": completed,
        }

    yield {"status": "pulling manifest"}
    for status in statuses:
        if status.state == "downloading" and status.size_bytes:
            size, is_open = status.size_bytes, True
            yield layer(status.downloaded_bytes)
            continue
        if is_open:
            is_open = False
            yield layer(size)
        if status.state in ("loading", "downloading"):
            yield {"status": "loading model" if size or status.size_bytes else "pulling manifest"}
    yield SUCCESS
