"""How every set of kernels samples: the parameters, the random numbers, and the method in torch."""

from collections import defaultdict
from collections.abc import Sequence
from ctypes import Structure, c_double, c_int64, c_uint64

import torch
from torch import Tensor
from torch.nn import functional

MASK_64 = 2**64 - 1
NO_TOKEN = -1
SAMPLE_BLOCK = 256


class SamplingParams(Structure):
    """How to sample the token at `index` of a job's output, laid out as the kernels read it.

    A temperature of 0 is greedy, and a `top_k` of 0 keeps every token.
    """

    _fields_ = (
        ("temperature", c_double),
        ("top_p", c_double),
        ("min_p", c_double),
        ("top_k", c_int64),
        ("seed", c_uint64),
        ("index", c_uint64),
    )


def mix(seed: int, number: int) -> int:
    """Return the output at `number` of a SplitMix64 generator seeded with `seed`."""
    z = (seed + (number + 1) * 0x9E3779B97F4A7C15) & MASK_64
    z = ((z ^ z >> 30) * 0xBF58476D1CE4E5B9) & MASK_64
    z = ((z ^ z >> 27) * 0x94D049BB133111EB) & MASK_64
    return z ^ z >> 31


def uniform(seed: int, number: int) -> float:
    return (mix(seed, number) >> 11) * 2.0**-53


def keep_top(logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """Return the logits without those that are below each row's `top_k` largest."""
    rows_by_k = defaultdict(list)
    for row, each in enumerate(params):
        if each.top_k and each.top_k < logits.shape[1]:
            rows_by_k[each.top_k].append(row)
    if not rows_by_k:
        return logits
    least = logits.new_full((len(params), 1), -torch.inf)
    for k, rows in rows_by_k.items():
        least[rows] = logits[rows].topk(k, sorted=False).values.amin(1, keepdim=True)
    return logits.masked_fill(logits < least, -torch.inf)


def sample(logits: Tensor, params: Sequence[SamplingParams]) -> list[int]:
    """Sample by rejection, so that top_p needs no sort.

    A token is in the nucleus if the likelier ones weigh less than top_p. If it is not, neither
    is any token as unlikely, so the next try is among the likelier ones alone. Each try picks
    a block and then a token in it: few boundaries, so rounding rarely changes the pick.
    """
    largest, tokens = logits.max(dim=1)
    finite = largest.isfinite()
    if any(each.temperature for each in params):
        settings = [(each.temperature, each.top_p, each.min_p) for each in params]
        options = torch.tensor(settings, device=logits.device)
        rows = (finite & (options[:, 0] > 0)).nonzero()[:, 0]
        temperature, top_p, min_p = options[rows, :, None].unbind(1)
        weights = ((keep_top(logits, params)[rows] - largest[rows, None]) / temperature).exp()
        weights = functional.pad(weights, (0, -weights.shape[1] % SAMPLE_BLOCK))
        nucleus = torch.where(top_p < 1, top_p * weights.sum(1, keepdim=True), torch.inf)
        weights *= weights >= min_p
        turn = 0
        while seeds := [mix(params[row].seed, params[row].index) for row in rows.tolist()]:
            blocks = weights.unflatten(1, (-1, SAMPLE_BLOCK))
            block = _pick(blocks.sum(2), [uniform(seed, turn) for seed in seeds])
            inside = blocks.take_along_dim(block[:, :, None], dim=1)[:, 0]
            token = block * SAMPLE_BLOCK + _pick(inside, [uniform(s, turn + 1) for s in seeds])
            tokens[rows] = token[:, 0]
            weights *= weights > weights.gather(1, token)
            likelier = weights.sum(1, keepdim=True)
            again = ((likelier > 0) & (likelier >= nucleus))[:, 0]
            rows, weights, nucleus, turn = rows[again], weights[again], nucleus[again], turn + 2
    return torch.where(finite, tokens, NO_TOKEN).tolist()


def _pick(weights: Tensor, fractions: list[float]) -> Tensor:
    """Find in each row the index at which the running sum passes that fraction of the whole."""
    running = weights.double().cumsum(1)
    targets = running.new_tensor(fractions)[:, None] * running[:, -1:]
    return torch.searchsorted(running, targets, right=True)
