"""Models' names as Ollama's clients write them: in any case, with a host and with a tag."""

import re
from contextlib import suppress

from tokenspool.tasks.jobs.spec import Kind
from tokenspool.tasks.models.catalog import Catalog, UnknownModelError, short_name

HUB_HOST = re.compile(r"^(?:https?://)?(?:hf|huggingface)\.co/", re.IGNORECASE)
LATEST = ":latest"


def bare(name: str) -> str:
    """Take the hub's host and the default tag off a name."""
    return HUB_HOST.sub("", name).removesuffix(LATEST)


def tagged(name: str) -> str:
    """Write a name as Ollama lists it. Clients add the default tag before they look for it."""
    return name if ":" in short_name(name) else name + LATEST


def whole_name(catalog: Catalog, name: str) -> str:
    """Find our name for the model that a client means."""
    with suppress(UnknownModelError):
        return catalog.whole_name(name)
    wanted, known = bare(name).lower(), catalog.names
    for form in (bare, lambda each: short_name(bare(each))):
        if len(found := [each for each in known if form(each).lower() == wanted]) == 1:
            return found[0]
    return catalog.whole_name(bare(name))


def name_or_default(catalog: Catalog, name: str, task: Kind) -> str:
    return whole_name(catalog, name) if name else catalog.find_for(task, None).name
