"""A model's three parts: its identity, the name that clients say, and one worker's offer."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self, TypedDict

from tokenspool.tasks.jobs.spec import ABILITIES, Kind
from tokenspool.tasks.models.vision import Vision
from tokenspool.tasks.redis.records import load_record


class Summary(TypedDict, total=False):
    """What a model's files say of its weights. What is not known is empty, 0 or absent."""

    format: str
    family: str
    precision: str
    parameters: int
    width: int


@dataclass(frozen=True)
class Identity:
    """What decides a job's tokens. A job is bound to it, so a takeover never switches model."""

    weights: str  # a digest
    vocabulary_size: int
    eos_ids: list[int]
    tokenizer: str = field(repr=False)  # a tokenizer.json
    quantization: str = ""  # whatever makes the served weights differ from those digested
    adapter: str = ""
    task: Kind = "generate"
    dimensions: int = 0  # the length of an embedding model's vectors
    summary: Summary = field(default_factory=Summary, compare=False)

    @cached_property
    def key(self) -> str:
        """Digest the parts that are named here, which stored jobs depend on.

        A part that is added later may count only where it is set. Of the tokenizer, only what
        each id stands for counts: the rest of its file varies with the library that wrote it.
        """
        described = json.loads(self.tokenizer)
        pieces = described.get("model", {}).get("vocab", {})
        if isinstance(pieces, list):  # Unigram's pairs of a piece and its score
            pieces = {piece: number for number, (piece, _) in enumerate(pieces)}
        added = {each["content"]: each["id"] for each in described.get("added_tokens", ())}
        vocabulary = sorted((pieces | added).items())
        parts: list[object] = [self.weights, self.vocabulary_size, self.eos_ids, vocabulary]
        if self.quantization or self.adapter:
            parts += [self.quantization, self.adapter]
        if self.dimensions:
            parts.append(self.dimensions)
        return _digest(json.dumps(parts))


@dataclass(frozen=True)
class Name:
    """What clients say, and how their requests become prompts. No waiting job depends on that."""

    id: str
    chat_template: str | dict[str, str] | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, float] = field(default_factory=dict)
    response_template: dict[str, Any] | None = (
        None  # how its output is parsed, in transformers' form
    )
    # What goes before a text to embed or a query, by the prompt's name. The default's name is "".
    prompts: dict[str, str] = field(default_factory=dict)
    # The lengths that its vectors were trained to be cut to. True is any, and False none.
    matryoshka: list[int] | bool = False
    truncation: str | None = None  # the operator's default, for requests that do not say
    vision: Vision | None = None  # how it takes images, if it does

    def of_embedder(self, may_cut: bool) -> "Name":
        """Keep what an embedding model needs. With `may_cut`, its operator allows any length."""
        return Name(self.id, prompts=self.prompts, matryoshka=may_cut or self.matryoshka)


@dataclass(frozen=True)
class Offer:
    """What one worker can run. Workers of one model may differ in it."""

    context_length: int
    engine: str = "builtin"
    abilities: tuple[str, ...] = ABILITIES

    def __str__(self) -> str:
        return f"{self.context_length}/{self.engine}/{','.join(sorted(self.abilities))}"

    @classmethod
    def parse(cls, stored: str) -> Self:
        context_length, engine, abilities = stored.split("/")[:3]
        return cls(int(context_length), engine, tuple(filter(None, abilities.split(","))))


@dataclass(frozen=True)
class Model:
    """A name and the identity that it points to: all that the API needs, without model files."""

    name: Name
    identity: Identity

    @cached_property
    def queue(self) -> str:
        """Name the queue of its jobs. Two names for the same weights keep their own workers."""
        return _digest(json.dumps([self.name.id, self.identity.key]))

    def stored_fields(self) -> list[str]:
        """Return the fields of its hash, each before its value."""
        identity = {k: v for k, v in vars(self.identity).items() if k not in ("key", "tokenizer")}
        parts = {"name": self.name, "identity": identity}
        facts = json.dumps(parts, sort_keys=True, default=vars)
        tokenizer = self.identity.tokenizer
        # An API process reads a model again when its edition has changed.
        edition = _digest(facts + tokenizer)
        listed = ["name", self.name.id, "edition", edition, "task", self.identity.task]
        listed += ["dimensions", str(self.identity.dimensions)]
        return [*listed, "facts", facts, "tokenizer", tokenizer]

    @classmethod
    def from_stored(cls, facts: str, tokenizer: str) -> Self:
        parts = json.loads(facts)
        identity = load_record(Identity, parts["identity"] | {"tokenizer": tokenizer})
        if vision := parts["name"].get("vision"):
            parts["name"]["vision"] = load_record(Vision, vision)
        return cls(load_record(Name, parts["name"]), identity)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
