"""Running a step of every size before the first job, so that none waits for a graph or a kernel."""

import time

import torch

from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.drafts.costs import FREE_ROWS
from tokenspool.workers.engine.models.interface import Model
from tokenspool.workers.engine.pages import pages_for
from tokenspool.workers.engine.scheduler import MAX_SCORED_ROWS

REPEATS = 3


@torch.inference_mode()
def warm_up(model: Model, step_tokens: int) -> dict[int, float]:
    """Return the seconds of a step by its rows, for as many as may be free. It spoils page 0.

    The largest goes first, so that the others fit in its memory. Each next one is a tenth smaller,
    which passes over no size of graph.
    """
    seconds, rows = {}, step_tokens
    while rows:
        # The tokens differ, or all would go to the same experts.
        tokens, scored = [n % FREE_ROWS for n in range(rows)], range(rows)[-MAX_SCORED_ROWS:]
        chunk = Chunk(tokens, 0, [0] * pages_for(rows), False, scored)
        _time(model, chunk)
        if rows * 9 // 10 <= FREE_ROWS:
            seconds[rows] = min(_time(model, chunk) for _ in range(REPEATS))
        rows = rows * 9 // 10 if rows > 32 else rows // 2
    return seconds


def _time(model: Model, chunk: Chunk) -> float:
    started = time.perf_counter()
    model.forward(StepBatch([chunk]))[0, 0].item()
    return time.perf_counter() - started
