"""Changing a batch's logits in place, in a few kernels and with no wait for the device."""

from array import array
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenspool.workers.engine.kernels.transfer import staging, upload
from tokenspool.workers.engine.sampling.grammar import Bits

BIAS, FACTOR, OFFSET = range(3)


class LogitEdits:
    """Changes to a few logits: add a bias, make it less likely by a factor, subtract an offset.

    They are flat arrays, so that one upload and a few kernels serve a whole batch.
    """

    def __init__(self) -> None:
        self.tokens = array("i")
        self.values = array("f")
        self._places: dict[int, int] = {}

    def set(self, token: int, kind: int, value: float) -> None:
        if (place := self._places.get(token)) is None:
            place = self._places[token] = len(self.values)
            self.tokens.append(token)
            self.values.extend((0.0, 1.0, 0.0))
        self.values[place + kind] = value


class RowEdits:
    """A bias and a factor for so many logits that they stay on the device, as whole rows."""

    def __init__(self, bias: Mapping[int, float], penalised: Collection[int], factor: float):
        self._biased = np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)
        self._penalised, self._factor = np.fromiter(penalised, np.int64), factor
        self._rows: Tensor | None = None

    def apply(self, row: Tensor) -> None:
        if self._rows is None:
            rows = np.zeros((2, len(row)), np.float32)
            rows[BIAS, self._biased[0]], rows[FACTOR] = self._biased[1], 1
            rows[FACTOR, self._penalised] = self._factor
            self._rows = upload(torch.from_numpy(rows), row.device)
        row.copy_(_penalise(row + self._rows[BIAS], self._rows[FACTOR]))


def apply_edits(logits: Tensor, edits: Mapping[int, LogitEdits]) -> None:
    device, counts = logits.device, [len(each.tokens) for each in edits.values()]
    total = sum(counts)
    tokens = _joined([each.tokens for each in edits.values()], total, torch.int32, device)
    values = _joined([each.values for each in edits.values()], 3 * total, torch.float32, device)
    rows, repeats = upload(torch.from_numpy(np.array([list(edits), counts])), device).unbind()
    places = rows.repeat_interleave(repeats, output_size=total), tokens
    bias, factor, offset = values.view(-1, 3).unbind(1)
    logits[places] = _penalise(logits[places] + bias, factor) - offset


def apply_masks(logits: Tensor, masks: Mapping[int, Bits]) -> None:
    """Ban the tokens that each row's mask lacks. The masks travel as bits."""
    device, (count, size) = logits.device, logits.shape
    bits = staging(len(masks) * -(-size // 8), torch.uint8, device).view(len(masks), -1)
    width = min(bits.shape[1], *map(len, masks.values()))
    host = bits.numpy()
    host[:, width:] = 0
    for row, mask in enumerate(masks.values()):
        host[row, :width] = mask[:width]
    flags = _banned_by_byte(device).index_select(0, upload(bits, device).flatten().int())
    banned = flags.view(torch.bool).view(len(masks), -1)[:, :size]
    if list(masks) == list(range(count)):
        logits.masked_fill_(banned, -torch.inf)
    else:
        rows = upload(torch.tensor(list(masks)), device)
        logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(banned, -torch.inf))


def _joined(parts: "list[array[Any]]", size: int, dtype: torch.dtype, to: torch.device) -> Tensor:
    host, start = staging(size, dtype, to), 0
    view = memoryview(host.numpy().data)
    for part in parts:
        view[start : (start := start + len(part))] = part
    return upload(host, to)


def _penalise(logits: Tensor, factor: Tensor) -> Tensor:
    return torch.where(logits < 0, logits * factor, logits / factor)


@cache
def _banned_by_byte(device: torch.device) -> Tensor:
    """Return for each byte of a mask the flags of its eight tokens, as one word."""
    allowed = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little")
    return upload(torch.from_numpy((1 - allowed).view(np.int64)), device)
