"""How likely the model itself found a token, before any bias, penalty or grammar."""

from torch import Tensor

from workers.engine.results import Logprobs

# JSON has no infinity.
LEAST = -9999.0


def score(logits: Tensor, tokens: list[int], alternatives: list[int]) -> list[Logprobs]:
    """For each row of logits, its token's log probability and so many alternatives."""
    logprobs = logits.log_softmax(1).nan_to_num_(LEAST).clamp_(min=LEAST)
    chosen = logprobs[list(range(len(tokens))), tokens].tolist()
    best = logprobs.topk(min(max(alternatives), logits.shape[1]))
    rows = zip(chosen, best.indices.tolist(), best.values.tolist(), alternatives, strict=True)
    return [
        Logprobs(logprob, list(zip(ids, values, strict=True))[:count])
        for logprob, ids, values, count in rows
    ]
