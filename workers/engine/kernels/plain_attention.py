"""Paged attention in plain torch: gather each sequence's keys and values, then attend."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tokenspool.workers.engine.batch import Span, StepBatch
from tokenspool.workers.engine.kernels.interface import Attention, KvShape
from tokenspool.workers.engine.pages import PAGE_TOKENS

# Decode tokens are attended together, padded to the longest. This bounds one such gather.
MAX_GATHER_TOKENS = 32_768


@dataclass(frozen=True)
class _Group:
    rows: Tensor  # [spans, queries]
    slots: Tensor  # [spans, keys]
    visible: Tensor  # [spans, 1, queries, keys]


class PlainKvLayer:
    def __init__(self, shape: KvShape, pages: int, dtype: torch.dtype, device: torch.device):
        slots = (pages * PAGE_TOKENS, shape.kv_heads)
        self._keys = torch.empty(*slots, shape.key_size, dtype=dtype, device=device)
        self._values = torch.empty(*slots, shape.value_size, dtype=dtype, device=device)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, batch: StepBatch, options: Attention
    ) -> Tensor:
        slots, groups = batch.once(
            ("plain", options.window, q.device), lambda: _plan(batch, options.window, q.device)
        )
        self._keys[slots] = k.to(self._keys.dtype)
        self._values[slots] = v.to(self._values.dtype)
        out = q.new_empty(*q.shape[:2], v.shape[2])
        for group in groups:
            keys = self._keys[group.slots].to(q.dtype).transpose(1, 2)
            values = self._values[group.slots].to(q.dtype).transpose(1, 2)
            mixed = _mix(q[group.rows].transpose(1, 2), keys, values, group.visible, options)
            out[group.rows] = mixed.transpose(1, 2)
        return out


def _mix(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, options: Attention) -> Tensor:
    if not options.softcap and options.sinks is None:
        return scaled_dot_product_attention(q, k, v, visible, scale=options.scale, enable_gqa=True)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = (q.float() @ k.float().transpose(2, 3)) * options.scale
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    if options.sinks is not None:
        sinks = options.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sinks], dim=-1)
    return scores.softmax(-1)[..., : v.shape[2]].to(v.dtype) @ v


def _plan(batch: StepBatch, window: int, device: torch.device) -> tuple[Tensor, list[_Group]]:
    groups = [[span] for span in batch.spans if span.rows > 1]
    decodes = sorted((span for span in batch.spans if span.rows == 1), key=lambda s: -s.position)
    while decodes:
        count = max(1, MAX_GATHER_TOKENS // (decodes[0].position + 1))
        groups.append(decodes[:count])
        del decodes[:count]
    return batch.slots.to(device), [
        _gather(spans, batch.horizons, window, device) for spans in groups
    ]


def _gather(spans: list[Span], horizons: Tensor, window: int, device: torch.device) -> _Group:
    offsets = torch.arange(spans[0].rows)
    rows = torch.tensor([span.first_row for span in spans])[:, None] + offsets
    queries = torch.tensor([span.position for span in spans])[:, None] + offsets
    first = (queries[:, :1] + 1 - window).clamp(min=0) if window else queries[:, :1] * 0
    keys = first + torch.arange(int((queries[:, -1:] - first).max()) + 1)
    visible = keys[:, None, :] <= horizons[rows][:, :, None]
    if window:
        visible &= keys[:, None, :] > queries[:, :, None] - window
    # Padding repeats the span's own last token: another's slot may hold NaN, which no mask hides.
    keys = torch.minimum(keys, queries[:, -1:])
    width = max(len(span.pages) for span in spans)
    table = torch.tensor([span.pages + [0] * (width - len(span.pages)) for span in spans])
    slots = table.gather(1, keys // PAGE_TOKENS) * PAGE_TOKENS + keys % PAGE_TOKENS
    return _Group(rows.to(device), slots.to(device), visible[:, None].to(device))
