"""The images of one prompt: where they lie, which of them a step needs, and what they give it."""

import bisect
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenspool.errors import first_line
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.engine.batch import ROPE_AXES, Chunk, ImageRows
from tokenspool.workers.engine.pages import PAGE_TOKENS
from tokenspool.workers.engine.vision.encoder import ImageEncoder, PlacedImage


class PromptImages:
    """An image is encoded only when its tokens are to be computed, so not if they are cached."""

    def __init__(self, spec: JobSpec, encoder: ImageEncoder, read: Callable[[str], bytes]):
        """Find each image's placeholders. It reads files, so keep it off the engine's thread."""
        self._encoder, vision = encoder, encoder.tower.vision
        self._is_mutual = bool(encoder.tower.mutual_rows)
        if self._is_mutual and spec.prompt_logprobs:
            raise ValueError("this model cannot score a prompt that has images")
        sizes = {d: encoder.size_of((spec.cache_scope, d), partial(read, d)) for d in spec.images}
        counts = [vision.placeholders(*sizes[digest]) for digest in spec.images]
        places = np.flatnonzero(np.array(spec.prompt) == vision.placeholder_id)
        if len(places) != sum(counts):
            raise ValueError(
                f"its prompt has {len(places):,} {vision.placeholder} tokens, and its images need"
                f" {sum(counts):,}"
            )
        if places[-1] == len(spec.prompt) - 1:
            raise ValueError("its prompt ends within an image; put some text after it")
        self._images: list[PlacedImage] = []
        self._marks: dict[int, bytes] = {}
        for digest, own in zip(spec.images, np.split(places, np.cumsum(counts)[:-1]), strict=True):
            start, stop = int(own[0]), int(own[-1]) + 1
            if vision.layout in ("fixed", "grid") and stop - start != len(own):
                raise ValueError(f"its prompt has text among an image's {vision.placeholder}")
            name = (spec.cache_scope, digest)
            self._images.append(PlacedImage(name, partial(read, digest), own, start, stop))
            page = start // PAGE_TOKENS
            self._marks[page] = self.mark(page) + f"{start}:{digest};".encode()
        self._stops = [image.stop for image in self._images]
        self._rope_positions: NDArray[np.int64] | None = None
        if vision.layout == "grid":
            self._lay_out_grids([vision.grid(*sizes[digest])[0] for digest in spec.images])
        self._held: dict[PlacedImage, Future[Tensor]] = {}
        self.fault: str | None = None

    def _lay_out_grids(self, widths: list[int]) -> None:
        """Give an image's rows their line and column. Text goes on after the largest of those."""
        parts, at, position = [], 0, 0
        for image, width in zip(self._images, widths, strict=True):
            text, nth = np.arange(image.start - at), np.arange(len(image.places))
            grid = np.stack([0 * nth, nth // width, nth % width]) + position + len(text)
            parts += [np.tile(text + position, (ROPE_AXES, 1)), grid]
            at, position = image.stop, int(grid.max()) + 1
        self._rope_positions, self._lag = np.concatenate(parts, axis=1), at - position

    def mark(self, page: int) -> bytes:
        """Name the images that begin in a page. Its hash, and so every later one, covers that."""
        return self._marks.get(page, b"")

    def ready(self, start: int, count: int) -> tuple[int, Future[Tensor] | None]:
        """Ask for the rows of these tokens, or else of the next image, one image at a time.

        Return how many of the tokens can be computed now, and what the others wait for.
        """
        self.release(start)
        for number, image in enumerate(self._after(start)):
            if number and image.start >= start + count:
                break
            rows = self._held[image] = self._encoder.ask(image)
            if not rows.done() or rows.exception():
                if rows.done() and (error := rows.exception()):
                    nth = self._images.index(image) + 1
                    self.fault = f"image {nth} could not be encoded: {first_line(error)}"
                return min(count, max(0, image.start - start)), rows
        return count, None

    def release(self, computed: float = float("inf")) -> None:
        """Let go of the rows of the images that are computed, or of all."""
        for image in [each for each in self._held if each.stop <= computed]:
            del self._held[image]
            self._encoder.release(image)

    def uncuttable(self, position: int) -> range:
        """Return the rows that see one another across the cut before `position`, if any do."""
        image = next(self._after(position), None) if self._is_mutual else None
        return range(image.start, image.stop) if image and image.start < position else range(0)

    def changes(self, position: int) -> bool:
        """Tell whether tokens from here on are computed otherwise than text is."""
        return position < self._stops[-1] or self._rope_positions is not None

    def fill(self, into: ImageRows, first_row: int, start: int, stop: int) -> None:
        """Describe the tokens from `start` to `stop`, which a batch has from `first_row` on."""
        shift = first_row - start
        if (grids := self._rope_positions) is not None:
            own = into.rope_positions[:, first_row : stop + shift]
            own -= self._lag
            own[:, : max(0, self._stops[-1] - start)] = grids[:, start:stop]
        for image in self._after(start):
            if image.start >= stop:
                break
            first, last = image.places.searchsorted((start, stop))
            rows = image.places[first:last] + shift
            into.parts.append((rows, self._held[image].result()[first:last]))
            if self._is_mutual:
                into.horizons[rows] = image.stop - 1

    def _after(self, position: int) -> Iterator[PlacedImage]:
        """Yield the images that have a row at or after this position."""
        return iter(self._images[bisect.bisect_right(self._stops, position) :])


def image_rows(
    chunks: Iterable[tuple[PromptImages | None, Chunk]], positions: Iterable[int]
) -> ImageRows | None:
    """Gather what images change in a step, or return None if that is nothing."""
    gathered, row = None, 0
    for images, chunk in chunks:
        if images and images.changes(chunk.position):
            gathered = gathered or ImageRows.of_text(positions)
            images.fill(gathered, row, chunk.position, chunk.position + len(chunk.tokens))
        row += len(chunk.tokens)
    return gathered
