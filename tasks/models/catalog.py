"""The models that are known at one moment, and which of them a request means."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from typing_extensions import TypedDict

from tokenspool.tasks.jobs.spec import Kind
from tokenspool.tasks.models.model import Offer
from tokenspool.tasks.models.status import Report, State, Status

CHOOSE_DEFAULT = " An admin can choose a default with `tokenspool models default`."
# What a model of each task does, and how to say that a model does not.
TASKS: dict[Kind, tuple[str, str]] = {
    "generate": ("generates text", "does not generate text"),
    "embed": ("serves /v1/embeddings", "does not make embeddings"),
    "rerank": ("serves /v1/rerank", "does not rerank"),
}


class ModelChoiceError(Exception):
    """A name, or the lack of one, picks no single model. The message is fit for a user."""


class UnknownModelError(ModelChoiceError):
    pass


class ModelNotAllowedError(UnknownModelError):
    """The model is not among those of the caller's key."""


class AmbiguousModelError(ModelChoiceError):
    pass


class WrongTaskError(ModelChoiceError):
    """The model, or every model, does something else than what was asked."""


class ModelLoadingError(ModelChoiceError):
    """The model that is meant has never been served, but may soon be."""


class ModelFailedError(ModelChoiceError):
    """The model that is meant has never been served, since it cannot be loaded."""


class Listing(NamedTuple):
    """One name, with the identity that its new jobs go to."""

    name: str
    queue: str
    edition: str
    offers: tuple[Offer, ...]  # the offers of its live workers, and of those that may come back
    workers: int
    queued: int
    served_at: float
    task: Kind = "generate"
    dimensions: int = 0  # the length of an embedding model's vectors
    is_loading: bool = False  # whether a worker is loading it, whose offer is not known yet

    @property
    def context_length(self) -> int:
        return max((offer.context_length for offer in self.offers), default=0)


class ModelJson(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    workers: int
    queued: int
    default: bool
    task: Kind
    takes_images: bool
    dimensions: int | None
    served_at: float
    on_demand: bool
    state: State
    reason: str | None
    size_bytes: int | None
    downloaded_bytes: int | None
    memory_bytes: int | None
    unloads_at: float | None


@dataclass(frozen=True)
class Catalog:
    models: dict[str, Listing]
    loading: frozenset[str] = frozenset()
    chosen: str | None = None  # the model that was chosen as the default
    supervised: dict[str, Report] = field(default_factory=dict)  # the models that load on demand
    added: frozenset[str] = frozenset()  # the models that admins have added
    expected: frozenset[str] = frozenset()  # the models whose workers an autoscaler starts
    allowed: Sequence[str] = ()  # the models of the key that it is shown to, if that has a list

    @property
    def names(self) -> list[str]:
        """Return every name, also of the models that take no jobs yet."""
        return sorted({*self.models, *self.loading, *self.supervised, *self.added})

    def status(self, name: str) -> Status:
        """Say where a model stands, by its whole name."""
        report, listing = self.supervised.get(name), self.models.get(name)
        if report:
            return report.status()
        if listing and listing.workers:
            return Status("loaded")
        return Status("loading" if name in self.loading else "unloaded")

    def is_served(self, name: str) -> bool:
        """Tell whether a job would run: the model has a worker, or gets one on demand."""
        listing, report = self.models.get(name), self.supervised.get(name)
        return bool(listing and (listing.workers or (report and not report.has_failed)))

    def find(self, name: str | None) -> Listing:
        """Find a model by its name or the last part of it. With no name, find the default."""
        if not (self.models or self.loading or self.supervised):
            if self.allowed:
                raise self._not_allowed()
            raise ModelLoadingError("No worker has loaded a model yet. Try again shortly.")
        names = [self.whole_name(name)] if name else self._defaults()
        # Of several that are loading, all but one may turn out to do another task.
        if names[0] not in self.models:
            if (status := self.status(names[0])).state == "failed":
                raise ModelFailedError(f"{names[0]} cannot be loaded: {status.reason}")
            raise ModelLoadingError(f"{names[0]} is loading. Try again shortly.")
        return self.models[_only(names, CHOOSE_DEFAULT)]

    def find_for(self, task: Kind, name: str | None) -> Listing:
        """Find a model that does a task. With no name, find the default among those that do."""
        if (named := self.models.get(name or "")) and named.task == task:
            return named
        able = self.for_task(task)
        if not name and (able.models or able.loading):
            return able.find(None)
        listing = self.find(name or next(iter(self.models), None))
        if listing.task != task:
            raise WrongTaskError(_explain_task(listing, task, sorted(able.models)))
        return listing

    def for_task(self, task: Kind) -> "Catalog":
        """Leave out the models that are known to do another task."""
        return self._without({name for name, each in self.models.items() if each.task != task})

    def only(self, allowed: Sequence[str] | None) -> "Catalog":
        """Show a key its own models. If the default is not one, the first of its list stands in."""
        if not (allowed and self.names):
            return self
        own = [name for each in allowed for name in self.meant_by(each)]
        others = set(self.names) - set(own)
        view = replace(self._without(others), added=self.added - others, allowed=allowed)
        live = view.for_task("generate")._live()
        defaults = [self.chosen, self.default, *(name for name in own if name in live)]
        return replace(view, chosen=next((name for name in defaults if name in own), None))

    def meant_by(self, name: str) -> list[str]:
        """Return the known names that are this one, or else those whose last part it is."""
        names = self.names
        return [name] if name in names else [each for each in names if short_name(each) == name]

    def _without(self, others: set[str]) -> "Catalog":
        models = {name: each for name, each in self.models.items() if name not in others}
        supervised = {name: each for name, each in self.supervised.items() if name not in others}
        return replace(self, models=models, loading=self.loading - others, supervised=supervised)

    def whole_name(self, name: str) -> str:
        """Find the known or loading model that a name means. Of several, a live one is meant."""
        if not (matches := self.meant_by(name)):
            if self.allowed and name not in self.allowed:
                raise self._not_allowed()
            names = self.names
            known = f"These are: {', '.join(names)}." if names else "None is."
            raise UnknownModelError(f"The model {name[:200]!a} is not served here. {known}")
        return _only([each for each in matches if each in self._live()] or matches)

    @property
    def default(self) -> str | None:
        """Return the default of the requests that generate text."""
        return self.default_for("generate")

    def default_for(self, task: Kind) -> str | None:
        names = self.for_task(task)._defaults()
        return names[0] if len(names) == 1 else None

    def ranked(self) -> list[Listing]:
        """List the live models first, then those that generate, then the default."""
        default = self.default
        return sorted(
            self.models.values(),
            key=lambda m: (
                not self.is_served(m.name),
                m.task != "generate",
                m.name != default,
                m.name,
            ),
        )

    def describe(self, listing: Listing) -> ModelJson:
        """Show a model as `/v1/models` and `tokenspool models` do."""
        status, is_on_demand = self.status(listing.name), listing.name in self.supervised
        return {
            "id": listing.name,
            "object": "model",
            "created": 0,
            "owned_by": "tokenspool",
            "max_model_len": listing.context_length,
            "workers": listing.workers,
            "queued": listing.queued,
            "default": listing.name == self.default_for(listing.task),
            "task": listing.task,
            "takes_images": any("images" in offer.abilities for offer in listing.offers),
            "dimensions": listing.dimensions or None,
            "served_at": listing.served_at,
            "on_demand": is_on_demand,
            "state": status.state,
            "reason": status.reason,
            "size_bytes": status.size_bytes or None,
            "downloaded_bytes": status.downloaded_bytes if status.size_bytes else None,
            "memory_bytes": status.memory_bytes if is_on_demand else None,
            "unloads_at": status.unloads_at,
        }

    def describe_name(self, name: str) -> ModelJson:
        """Show a model by its whole name, even if it has never been loaded."""
        return self.describe(self.models.get(name) or Listing(name, "", "", (), 0, 0, 0))

    def describe_all(self, with_unpublished: bool = False) -> list[ModelJson]:
        """Show the models that take jobs, and if asked those that have never been loaded."""
        others = [name for name in self.names if with_unpublished and name not in self.models]
        return [*map(self.describe, self.ranked()), *map(self.describe_name, others)]

    def _not_allowed(self) -> ModelNotAllowedError:
        absent = "" if self.names else " None of them is served now."
        message = f"This API key may use only these models: {', '.join(self.allowed)}.{absent}"
        return ModelNotAllowedError(message)

    def _live(self) -> list[str]:
        return [name for name in self.models if self.is_served(name) or name in self.expected]

    def _defaults(self) -> list[str]:
        """Return the names that a request without one may mean."""
        if self.chosen and self.chosen in {*self.models, *self.loading, *self.supervised}:
            return [self.chosen]
        if live := self._live():
            # Adding a model must not break the requests that name none.
            own = [n for n in live if n not in self.added or self.status(n).is_configured]
            return own or live
        # While one model loads in place of another, a job for the other would wait for ever.
        coming = self.loading or self.supervised.keys()
        likely = [m for m in self.models.values() if not coming or m.name in coming]
        return [max(likely, key=lambda m: m.served_at).name] if likely else sorted(coming)


def short_name(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2]


def _explain_task(listing: Listing, asked: Kind, able: list[str]) -> str:
    instead = f"Set model to one of: {', '.join(able)}." if able else "No model here does."
    return f"{listing.name} {TASKS[listing.task][0]}, and {TASKS[asked][1]}. {instead}"


def _only(names: list[str], hint: str = "") -> str:
    if len(names) > 1:
        message = f"Several models are served. Set model to one of: {', '.join(sorted(names))}."
        raise AmbiguousModelError(message + hint)
    return names[0]
