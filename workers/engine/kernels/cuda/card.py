"""What the choice of a kernel's tiles needs to know of a GPU."""

from functools import cache
from typing import NamedTuple

import torch
import triton

# Left to the compiler, for its barriers and reductions.
SPARE_SHARED_BYTES = 2048


class Card(NamedTuple):
    capability: int = 90
    shared_bytes: int = 227 * 1024  # the most that one program may have

    def stages(self, wanted: int, stage_bytes: int, other_bytes: int = 0) -> int:
        """Return how many of a loop's loads can be under way at once. That changes no bit."""
        room = self.shared_bytes - SPARE_SHARED_BYTES - other_bytes
        return max(1, min(wanted, room // stage_bytes))


@cache
def card_of(device: torch.device) -> Card:
    """Describe a GPU. Triton's interpreter gets the tiles of an H100."""
    if device.type != "cuda":
        return Card()
    major, minor = torch.cuda.get_device_capability(device)
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Card(10 * major + minor, properties["max_shared_mem"])
