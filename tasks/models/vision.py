"""How a model takes images: the tokens that stand for one in a prompt, from its size alone.

The arithmetic is that of each family's processor in transformers, down to its roundings.
"""

import math
from dataclasses import dataclass
from typing import Literal

MAX_ASPECT_RATIO = 200
MAX_TILED_EDGE = 4096

Layout = Literal["fixed", "tiles", "lines", "grid"]


class ImageShapeError(ValueError):
    """The model cannot take an image of this shape. The message is fit for a user."""


@dataclass(frozen=True)
class Vision:
    """What a model that takes images publishes.

    | Layout  | Families        | An image is                                                   |
    | `fixed` | LLaVA, Gemma 3  | `tokens` placeholders                                         |
    | `tiles` | SmolVLM         | scaled to `longest_edge` and cut into squares of `edge`; each |
    |         |                 | square, and then the whole, is `tokens` placeholders          |
    | `lines` | Mistral 3       | shrunk to `longest_edge`, with a placeholder for each `edge`  |
    | `grid`  | Qwen2.5-VL      | scaled to between two areas, with the same                    |
    """

    layout: Layout
    marker: str  # what the chat template writes for an image
    placeholder: str  # the token that stands for one of an image's embeddings
    placeholder_id: int
    tokens: int = 0
    edge: int = 0
    longest_edge: int = 0  # With tiles, 0 is for a model that sees only the whole.
    min_pixels: int = 0
    max_pixels: int = 0
    before: str = ""  # the text before the image, or before each of its tiles
    between: str = ""  # the text between the image's lines
    after: str = ""

    def expand(self, width: int, height: int) -> str:
        """Return the text that replaces the marker of an upright image of this size."""
        across, down = self.grid(width, height)
        if self.layout != "tiles":
            line = self.placeholder * (across * (self.tokens or 1))
            return self.before + self.between.join([line] * down) + self.after
        tile = self.placeholder * self.tokens
        lines = [
            "".join(f"{self.before}<row_{y + 1}_col_{x + 1}>{tile}" for x in range(across)) + "\n"
            for y in range(down)
        ]
        tiles = "".join(lines) + "\n" if across * down > 1 else ""
        return f"{tiles}{self.before}<global-img>{tile}{self.after}"

    def placeholders(self, width: int, height: int) -> int:
        """Count the placeholders in that text."""
        parts = math.prod(self.grid(width, height))
        return (parts + (self.layout == "tiles" and parts > 1)) * (self.tokens or 1)

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Return how many parts the image has across and down. Raises `ImageShapeError`."""
        if not 0 < max(width, height) <= MAX_ASPECT_RATIO * min(width, height):
            raise ImageShapeError(
                f"An image of {width:,} by {height:,} pixels is too narrow: one side may be at"
                f" most {MAX_ASPECT_RATIO} times the other. Crop it, or cut it into pieces."
            )
        if self.layout == "grid":
            return self._by_area(width, height)
        if self.layout == "lines":
            ratio = max(1.0, max(width, height) / self.longest_edge)
            return self._cover(max(1, int(width / ratio))), self._cover(max(1, int(height / ratio)))
        if self.layout == "tiles" and self.longest_edge:
            return self._tiles(width, height)
        return 1, 1

    def _cover(self, pixels: int) -> int:
        return -(-pixels // self.edge)

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        is_wide = width >= height
        width, height = _with_longest(width, height, self.longest_edge)
        if is_wide:
            height = max(1, height + height % 2)
        else:
            width = max(1, width + width % 2)
        if max(width, height) > MAX_TILED_EDGE:
            width, height = (max(1, side) for side in _with_longest(width, height, MAX_TILED_EDGE))
        width, height = _with_longest(width, height, self._cover(max(width, height)) * self.edge)
        return self._cover(width), self._cover(height)

    def _by_area(self, width: int, height: int) -> tuple[int, int]:
        edge, area = self.edge, width * height
        across, down = round(width / edge), round(height / edge)
        if across * down * edge**2 > self.max_pixels:
            shrink = math.sqrt(area / self.max_pixels)
            return max(1, int(width / shrink / edge)), max(1, int(height / shrink / edge))
        if across * down * edge**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / area)
            return math.ceil(width * grow / edge), math.ceil(height * grow / edge)
        return across, down


def _with_longest(width: int, height: int, longest: int) -> tuple[int, int]:
    ratio = width / height
    return (longest, int(longest / ratio)) if width >= height else (int(longest * ratio), longest)
