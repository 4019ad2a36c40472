"""Replaying a step's layers as one CUDA graph, from buffers that are padded to a few sizes."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from tokenspool.workers.engine.kernels.cuda import products
from tokenspool.workers.engine.kernels.cuda.layout import NO_SLOT, Work

# Room for the page tables of 16 million tokens. A step with more runs without a graph.
LAYOUT_WORDS = 2**20

# It changes the hidden state in place, given a layout for each window that the layers have.
Layers = Callable[[Tensor, Mapping[int, Work]], None]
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


class Graphs:
    """One graph for each size, recorded at its first step. It holds any mix of prompts and drafts.

    Rows of padding compute on leftovers. That is safe: no kernel mixes rows, and they have no slot.
    """

    def __init__(self, layers: Layers, record: Recorder, like: Tensor, windows: Sequence[int]):
        """Make the buffers. `like` is a row of the hidden state."""
        self._layers, self._record = layers, record
        self._replays: dict[int, Replay] = {}
        # Tensors made in inference mode cannot be written outside it. That goes for these
        # buffers, and for the random state that torch makes at a capture.
        with torch.inference_mode(False):
            self._hidden = like.new_zeros(products.SIZES[-1], len(like))
            self._words = {w: like.new_zeros(LAYOUT_WORDS, dtype=torch.int32) for w in windows}

    def run(self, hidden: Tensor, layouts: Mapping[int, Tensor], size: int) -> Tensor | None:
        """Replay a step of `size` rows, or return None if it does not fit the buffers."""
        if size > len(self._hidden) or max(map(len, layouts.values())) > LAYOUT_WORDS:
            return None
        if size not in self._replays:
            self._replays[size] = self._recorded(size)
        for window, words in layouts.items():
            self._words[window][: len(words)] = words
        self._hidden[: len(hidden)] = hidden
        self._replays[size]()
        return self._hidden[:size]

    @torch.inference_mode(False)
    def _recorded(self, size: int) -> Replay:
        # All rows are padding while it is recorded, so that no page is written.
        works = {window: Work.of(words.zero_(), size) for window, words in self._words.items()}
        for work in works.values():
            work.slots.fill_(NO_SLOT)
        layers, hidden = self._layers, self._hidden[:size]
        return self._record(lambda: layers(hidden, works))
