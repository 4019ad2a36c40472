"""What the engine needs from a model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor

from tokenspool.workers.engine.batch import StepBatch
from tokenspool.workers.engine.kernels.interface import Kernels, KvShape, Tap


class Model(Protocol):
    name: str
    kernels: Kernels  # those of the device that has the embedding and the head
    kv_shapes: list[KvShape]

    def allocate(self, pages: int, window_pages: int | None = None) -> None:
        """Replace the KV pool with an empty one. Windowed layers get `window_pages`, if given."""

    def forward(self, batch: StepBatch) -> Tensor:
        """Write the batch's KV, and give float32 logits for its `logit_rows`."""

    def tapped(self, taps: Sequence[Tap], window: int) -> AbstractContextManager[None]:
        """Have a tap after the embedding and each layer, and no window wider than `window`.

        It needs a new pool on entering and on leaving.
        """
