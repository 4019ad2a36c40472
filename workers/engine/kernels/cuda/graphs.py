"""Replaying a decode step's layers as one CUDA graph, from buffers padded to a few fixed sizes."""

import bisect
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from tokenspool.workers.engine.batch import StepBatch
from tokenspool.workers.engine.kernels.cuda.layout import NO_SLOT, Extent, Work, lay_out
from tokenspool.workers.engine.kernels.transfer import upload

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
# Room for the page lists of 16 million tokens. A step with more runs without a graph.
LAYOUT_WORDS = 2**20

# The layout for the layers of each window, 0 being none, since windowed ones have their own pages.
Works = Mapping[int, Work]
# (hidden, works, cos, sin); it changes hidden in place.
Layers = Callable[[Tensor, Works, Tensor, Tensor], None]
Replay = Callable[[], None]
# Records a function that reads and writes only fixed tensors.
Recorder = Callable[[Callable[[], None]], Replay]


class CudaRecorder:
    """Captures CUDA graphs.

    They share one memory pool, which is safe since none leaves a result in it. They must be dropped
    together: dropping one frees its stream's cuBLAS workspace.
    """

    def __init__(self, device: torch.device):
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, run: Callable[[], None]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        # The outer context restores the stream after a failed capture; the inner one does not.
        with torch.cuda.stream(self._stream):
            run()  # compiles the kernels and sets up cuBLAS, which a capture may not do
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                run()
        return graph.replay


class DecodeGraphs:
    def __init__(
        self,
        layers: Layers,
        record: Recorder,
        like: Tensor,
        angles: int,
        max_rows: int,
        windows: Sequence[int] = (0,),
    ):
        """Record a graph for each size, up to the first that holds `max_rows`.

        `like` is a row of the hidden state; `angles` is how many of a row's cosines and sines the
        layers read. `windows` are those that the layers have.
        """
        self._sizes = SIZES[: bisect.bisect_left(SIZES, max_rows) + 1]
        largest = self._sizes[-1]
        # Tensors made in inference mode cannot be written outside it. That goes for these
        # buffers, and for the random state that torch makes at a capture.
        with torch.inference_mode(False):
            self._hidden = like.new_zeros(largest, len(like))
            self._cos = like.new_zeros(largest, angles, dtype=torch.float32)
            self._sin = torch.zeros_like(self._cos)
            self._words = {w: like.new_zeros(LAYOUT_WORDS, dtype=torch.int32) for w in windows}
            # The largest goes first, so that the others fit in the memory that it frees.
            self._replays = {size: self._record(layers, record, size) for size in self._sizes[::-1]}

    def _record(self, layers: Layers, record: Recorder, size: int) -> Replay:
        # All rows are padding while it is recorded, so that no page is written.
        works = {w: Extent(size, size, 0).view(words.zero_()) for w, words in self._words.items()}
        for work in works.values():
            work.slots.fill_(NO_SLOT)
        hidden, cos, sin = self._hidden[:size], self._cos[:size], self._sin[:size]
        return record(lambda: layers(hidden, works, cos, sin))

    def run(self, hidden: Tensor, batch: StepBatch, cos: Tensor, sin: Tensor) -> Tensor | None:
        """Replay the smallest graph that fits the batch, or return None if none does.

        The output is good until the next run. Padding rows compute on leftovers, which is safe: no
        kernel mixes rows, and they have no slot.
        """
        rows = len(hidden)
        if rows != len(batch.spans) or rows > self._sizes[-1]:
            return None
        size = self._sizes[bisect.bisect_left(self._sizes, rows)]
        for window, buffer in self._words.items():
            words = _padded(batch.for_window(window), size)
            if len(words) > len(buffer):
                return None
            buffer[: len(words)] = upload(words, hidden.device)
        self._hidden[:rows], angles = hidden, self._cos.shape[1]
        self._cos[:rows], self._sin[:rows] = cos[:, :angles], sin[:, :angles]
        self._replays[size]()
        return self._hidden[:rows]


def _padded(batch: StepBatch, size: int) -> Tensor:
    padding = size - len(batch.spans)
    return batch.once(("padded", size), lambda: lay_out(batch, 1, padding))[1]
