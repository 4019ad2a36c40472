"""What a worker needs from an outside engine. Token ids go in, and ids or vectors come out."""

import base64
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.models.model import Model
from tokenspool.tasks.models.vision import Vision
from tokenspool.workers.engine.results import Logprobs
from tokenspool.workers.outside.http import HttpClient
from tokenspool.workers.outside.images import EngineImage

Banned = NDArray[np.bool_]  # by token id


@dataclass(frozen=True)
class Served:
    """What an engine says that it serves. If any of it changes, it is another model."""

    model: str  # its folder, file or name on the hub
    quantization: str = ""
    adapter: str = ""
    vocabulary_size: int | None = None


class Status(NamedTuple):
    served: Served
    context_length: int


class Tokens(NamedTuple):
    """What the model's token ids stand for."""

    bytes_of: Callable[[int], bytes]
    size: int


class Continuation(NamedTuple):
    """The rest of a job, from the tokens that it has so far."""

    spec: JobSpec
    generated: list[int]
    eos_ids: list[int]
    grammar: str | None = None  # a grammar for the engine to follow from its start
    images: Sequence[EngineImage] = ()  # With images, the prompt has one marker for each.

    @property
    def prompt(self) -> list[int]:
        return self.spec.prompt + self.generated

    @property
    def max_tokens(self) -> int:
        return self.spec.max_tokens - len(self.generated)

    @property
    def min_tokens(self) -> int:
        """Count the next tokens that may not be EOS. With `ignore_eos`, EOS is one like any."""
        return 0 if self.spec.ignore_eos else max(0, self.spec.min_tokens - len(self.generated))

    def seed(self, redraw: int = 0) -> int:
        """Derive a seed from the offset, since an engine's draws start again with each request."""
        parts = f"{self.spec.seed} {len(self.generated)} {redraw}"
        return int.from_bytes(hashlib.sha256(parts.encode()).digest()[:4]) >> 1


class Reader(Protocol):
    """Where an engine's answer goes."""

    is_heard: bool  # set at any sign of progress
    cached_tokens: int
    prompt_progress: tuple[int, int] | None  # computed and all tokens, if the engine tells
    prompt_logprobs: list[Logprobs] | None

    def take(self, token: int, logprobs: Logprobs | None) -> bool:
        """Take the next token, and tell whether to go on."""


class OutsideEngine(Protocol):
    name: str
    abilities: tuple[str, ...]
    follows_grammars: bool  # whether it takes a grammar in llguidance's form
    how_to_embed: str  # the flags that start it as an embedder, for an error message

    def __init__(self, http: HttpClient, model_id: str, tokens: Tokens):
        """`model_id` is the model or adapter to ask for. Without one, it is the base model."""

    async def status(self, quick: bool = False) -> Status:
        """Ask what it serves. With `quick`, leave out the calls that would wait for its step."""

    async def version(self) -> str: ...

    async def slots(self, context_length: int) -> int: ...

    async def detokenize(self, tokens: list[int]) -> str: ...

    async def vision(self, model: Model, tokenizer: Tokenizer) -> Vision | None:
        """Find out how the model takes images on this engine, if it does."""

    async def embed(self, inputs: list[list[int]], scope: str) -> list[bytes]:
        """Return each input's vector, as little-endian float32, with no other scope's cache."""

    async def generate(self, request: Continuation, reader: Reader) -> None:
        """Give the reader tokens until it has had enough. It may stop sooner, to be asked again."""

    async def draw(self, request: Continuation, banned: Banned, reader: Reader) -> None:
        """Give the reader one token that is not banned."""


def read_vectors(answer: Any) -> list[bytes]:
    """Read an answer in OpenAI's form, with base64."""
    rows = sorted(answer["data"], key=lambda row: row["index"])
    return [base64.b64decode(row["embedding"], validate=True) for row in rows]
