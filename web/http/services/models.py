"""The models that are served, and turning text into their token ids."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from copy import copy
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, TypeVar

import gevent
from gevent.lock import Semaphore
from tokenizers import Tokenizer

from tokenspool.errors import first_line
from tokenspool.tasks.errors import ModelGoneError
from tokenspool.tasks.jobs.spec import Kind
from tokenspool.tasks.models.catalog import Catalog, Listing
from tokenspool.tasks.models.model import Model, Offer
from tokenspool.tasks.models.registry import Registry
from tokenspool.web.http.request.errors import beyond_context, invalid
from tokenspool.web.http.services.chat_template import render_chat
from tokenspool.web.http.services.combining import combined
from tokenspool.web.http.services.control_tokens import MARK, ControlTokens
from tokenspool.web.http.services.image_marks import MARKS, ImageTemplate, expanded, images_in
from tokenspool.web.http.services.images import ImageReader
from tokenspool.web.http.services.turns import Turns, current_owner

# A shorter text is tokenized sooner than a thread could be woken for it.
MAX_INLINE_CHARACTERS = 1000
MAX_CHARACTERS_PER_TOKEN = 16
MIN_CHARACTER_LIMIT = 1_000_000
MAX_CACHED_MODELS = 64
# A tokenizer takes about 250 bytes for each token, so longer texts take turns.
LONG_CHARACTERS = 200_000
MIN_TOKEN_LIMIT = 500_000

T = TypeVar("T")

_long_texts = Turns(1)


class ServedModel:
    def __init__(self, queue: str, model: Model, context_length: int):
        self.queue = queue
        self.name, self.identity = model.name, model.identity
        self.context_length = context_length  # the longest on offer, which changes with the workers
        self.offers: tuple[Offer, ...] = ()
        self.is_loading = False
        self.images: ImageReader | None = None  # loads the images of this model's requests
        self.tokenizer: Any = Tokenizer.from_str(model.identity.tokenizer)

    @cached_property
    def control_tokens(self) -> ControlTokens:
        vision = self.name.vision
        of_images = (vision.marker, vision.placeholder) if vision else ()
        return ControlTokens(self.tokenizer, str(self.name.chat_template), of_images)

    @cached_property
    def _image_template(self) -> ImageTemplate | None:
        vision = self.name.vision
        return ImageTemplate(vision, partial(render_chat, self.name)) if vision else None

    def encode_chat(self, text: str, param: str) -> tuple[list[int], list[str]]:
        """Encode a rendered chat. Return its tokens, and the digests of its images in order."""
        if not ((vision := self.name.vision) and (images := images_in(text))):
            return self.encode(text, param, add_special_tokens=False), []
        rows = sum(vision.placeholders(width, height) for _, width, height in images)
        if rows > max(MIN_TOKEN_LIMIT, self.context_length):
            raise beyond_context(param, self.context_length, f"The images have {rows:,} tokens.")
        tokens = self.encode(expanded(text, vision), param, add_special_tokens=False)
        if tokens.count(vision.placeholder_id) != rows:
            cause = f"text beside an image spells {vision.placeholder}, which stands for images"
            raise invalid(param, f"{param}: {cause}. Leave sanitize_control_tokens on.")
        return tokens, [digest for digest, _, _ in images]

    def encode(
        self, text: str, param: str = "prompt", add_special_tokens: bool = True
    ) -> list[int]:
        limit = max(MIN_CHARACTER_LIMIT, MAX_CHARACTERS_PER_TOKEN * self.context_length)
        if len(text) > limit:
            cause = f"The prompt has {len(text):,} characters, and the limit is {limit:,}."
            raise beyond_context(param, self.context_length, cause)
        if len(text) > LONG_CHARACTERS:
            self._refuse_hopeless(text, param)
        if MARK in text:
            return _off_the_loop(len(text), lambda: self.control_tokens.encode(text))
        [tokens] = self.encode_all([text], add_special_tokens)
        size = len(self._opening) if add_special_tokens else 0
        # A text that a chat template has written may begin with its own BOS.
        return tokens[size:] if size and tokens[size : 2 * size] == self._opening else tokens

    @cached_property
    def _opening(self) -> list[int]:
        """Find the tokens that the tokenizer puts before a prompt, such as BOS."""
        if self.identity.task != "generate":
            return []  # A text to embed is no prompt, and is taken as it is.
        encoding = self.tokenizer.encode("a")
        pairs = zip(encoding.ids, encoding.special_tokens_mask, strict=True)
        return [token for token, _ in takewhile(lambda pair: pair[1], pairs)]

    def _refuse_hopeless(self, text: str, param: str) -> None:
        """Count a long text's tokens in pieces, and raise once they are far beyond the context."""
        most, count = max(MIN_TOKEN_LIMIT, self.context_length * 5 // 4), 0
        if len(text.encode()) <= 2 * most:
            return
        for start in range(0, len(text), LONG_CHARACTERS):
            piece = text[start : start + LONG_CHARACTERS].replace(MARK, "")
            if (count := count + len(self.encode_all([piece])[0])) > most:
                cause = f"The prompt has over {most:,} tokens."
                raise beyond_context(param, self.context_length, cause)

    def encode_all(self, texts: list[str], add_special_tokens: bool = True) -> list[list[int]]:
        def encode() -> list[list[int]]:
            # Only the batch form lets go of the interpreter's lock.
            batch = self.tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
            return [each.ids for each in batch]

        return _off_the_loop(sum(map(len, texts)), encode)

    def render(
        self, messages: Sequence[dict[str, Any]], param: str = "messages", **variables: Any
    ) -> str:
        if not self.name.chat_template:
            raise invalid(param, f"{self.name.id} has no chat template. Send a prompt instead.")
        try:
            return render_chat(self.name, messages, self._image_template, **variables)
        except Exception as error:
            reason = MARKS.sub("[image]", first_line(error).replace(MARK, ""))
            raise invalid(param, f"The chat template refuses these: {reason}") from error


def _off_the_loop(characters: int, encode: Callable[[], list[T]]) -> list[T]:
    """Tokenize on a thread, unless there is so little to do that it is not worth one."""
    if characters <= MAX_INLINE_CHARACTERS:
        return encode()
    with _long_texts.take(current_owner.get()) if characters > LONG_CHARACTERS else nullcontext():
        return list(gevent.get_hub().threadpool.apply(encode))


class Models:
    def __init__(
        self,
        registry: Registry,
        images: ImageReader | None = None,
        allowed: Callable[[str], Sequence[str] | None] = lambda owner: None,
    ):
        """`allowed` gives a key's list of models, if it has one."""
        self._registry, self._images, self._allowed = registry, images, allowed
        self._catalog = combined(lambda asked: [registry.catalog()] * len(asked))
        self._loaded: dict[str, ServedModel] = {}  # by edition
        self._loading = Semaphore()

    def as_of_now(self) -> "Models":
        """Return a view that reads the catalog only once, for a batch's next lines."""
        view, catalog = copy(self), self._catalog(None)
        view._catalog = lambda _: catalog
        return view

    def catalog(self) -> Catalog:
        """Return the models that the key at work may use. Every job's model is found here."""
        return self._catalog(None).only(self._allowed(current_owner.get()))

    def find(self, name: str | None, task: Kind = "generate") -> Listing:
        return self.catalog().find_for(task, name)

    def choose(self, name: str | None, task: Kind = "generate") -> ServedModel:
        return self.load(self.find(name, task))

    def choose_any(self, name: str | None) -> ServedModel:
        """Choose a model of any task. With no name, one that generates comes first."""
        catalog = self.catalog()
        generating = catalog.for_task("generate")
        return self.load((generating if generating.models and not name else catalog).find(name))

    def preload(self) -> None:
        """Read the tokenizers of the models that have a worker, so that no job waits for that."""
        for listing in self._registry.catalog().ranked()[:MAX_CACHED_MODELS]:
            if listing.workers:
                with suppress(Exception):  # One that cannot be read fails only its own requests.
                    self.load(listing)

    def load(self, listing: Listing) -> ServedModel:
        """Return a listed model. Its tokenizer and template are read once for each edition."""
        if listing.edition not in self._loaded:
            with self._loading:
                if listing.edition not in self._loaded:
                    self._read(listing)
        served = self._loaded[listing.edition]
        served.context_length, served.offers = listing.context_length, listing.offers
        served.is_loading, served.images = listing.is_loading, self._images
        return served

    def _read(self, listing: Listing) -> None:
        if not (model := self._registry.model(listing.queue)):
            raise ModelGoneError
        if len(self._loaded) >= MAX_CACHED_MODELS:
            del self._loaded[next(iter(self._loaded))]
        self._loaded[listing.edition] = ServedModel(listing.queue, model, listing.context_length)
