"""Checking at load that our forward pass gives what transformers' own gives.

Some models accept another attention function and then mix tokens somewhere else too. Only a
comparison shows that. It packs two sequences, splits them over steps and scatters their pages.
"""

import random
from typing import Any

import torch
from torch import Tensor

from workers.engine.batch import Batch, Piece
from workers.engine.models.interface import Model

LENGTHS = (21, 9)
PAGES = ([2, 0], [1])
# Of the logits' spread. Rounding stays several times under these; a wrong forward gives about 1.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.1, torch.bfloat16: 0.25}


class SelfCheck:
    def __init__(self, source: Any):
        """Runs the reference now, since building our model takes the source apart."""
        vocabulary = source.get_input_embeddings().weight.shape[0]
        draw = random.Random(0)
        self._tokens = [[draw.randrange(vocabulary) for _ in range(size)] for size in LENGTHS]
        inputs = [torch.tensor([tokens], device=source.device) for tokens in self._tokens]
        self._expected = [source(x, use_cache=False).logits[0].float().cpu() for x in inputs]
        self.vocabulary_size: int = min(vocabulary, self._expected[0].shape[1])

    def mismatch(self, model: Model) -> str | None:
        model.allocate(sum(map(len, PAGES)))
        ours: list[Tensor] = []
        theirs: list[Tensor] = []
        for start, stop in ((0, -4), (-4, -1), (-1, None)):
            pieces = []
            for tokens, pages, expected in zip(self._tokens, PAGES, self._expected, strict=True):
                pieces.append(Piece(tokens[start:stop], start % len(tokens), pages, True))
                theirs.append(expected[start:stop][-1])
            ours.extend(model.forward(Batch(pieces)).cpu())
        reference = torch.stack(theirs)
        spread = (reference - reference.mean(1, keepdim=True)).norm().clamp(min=1e-6)
        error = float((torch.stack(ours) - reference).norm() / spread)
        allowed = TOLERANCE[model.kernels.dtype]
        if error <= allowed:
            return None
        return f"its logits differ from transformers' by {error:.1%} ({allowed:.1%} is allowed)"
