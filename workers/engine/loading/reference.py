"""What transformers' own pass makes of some sequences, and how far rounding moves each layer.

The first sequence has a twin at the end of the batch. Each layer gets the same input for both, but
rounds the twin's otherwise. What then differs between them is that layer's noise.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from tokenspool.workers.engine.models.states import watching_states
from tokenspool.workers.engine.quantization.modules import QuantizedLinear

ATTENTION_NAME = "tokenspool-reference"
TWIN = -1
# The native kernels give each group of so many inputs of a quantized matrix one scale.
INPUT_GROUP = 32


class Reference:
    """Its tensors are on the host, and begin with [sequences, tokens]."""

    def __init__(self, source: Any, sequences: list[list[int]], window: int, rounds_inputs: bool):
        """Run the sequences, with any sliding window narrowed to `window`.

        `rounds_inputs` says that the kernels round a quantized matrix's inputs to 8 bits.
        """
        self.states: list[Tensor] = []  # after the embedding, and after each layer
        self.devices: list[torch.device] = []  # where each state was made
        self._length, self._dice = len(sequences[0]), torch.Generator().manual_seed(0)
        options: dict[str, Any] = {"use_cache": False}
        code = sys.modules[type(source).__module__]
        self._eager: Any = getattr(code, "eager_attention_forward", None)
        if self._eager:
            AttentionInterface.register(ATTENTION_NAME, _attention)
            AttentionMaskInterface.register(ATTENTION_NAME, eager_mask)
            source.set_attn_implementation(ATTENTION_NAME)
            options["attend"] = self._attend
        # Each pass unpacks every quantized weight, so there is one. No token sees the padding.
        tokens = pad_sequence([*map(torch.tensor, [*sequences, sequences[0]])], batch_first=True)
        with contextlib.ExitStack() as stack:
            stack.enter_context(_narrowed(source.config.get_text_config(), window))
            stack.enter_context(watching_states(source, self._keep))
            for module in source.modules():
                if rounds_inputs and isinstance(module, QuantizedLinear):
                    stack.enter_context(module.register_forward_pre_hook(_round_twin))
            self.logits: Tensor = source(tokens.to(source.device), **options).logits.cpu()

    def noise(self) -> Tensor:
        """Return the share that most of the twin's rows keep to, in each state and the logits."""
        outputs = [each[:, : self._length] for each in (*self.states, self.logits)]
        own = [each[0].float() for each in outputs]
        apart = [sizes(each[TWIN] - row) for each, row in zip(outputs, own, strict=True)]
        return (
            (torch.stack(apart) / torch.stack(changes(own))).nan_to_num(0.0).quantile(0.75, dim=1)
        )

    def _keep(self, state: Tensor) -> None:
        self.states.append(state.to("cpu", copy=True))
        self.devices.append(state.device)
        # Changing last bits makes all the next layer's roundings fall otherwise.
        state[TWIN] = self._nudged(state[0], torch.finfo(state.dtype).eps / 2)

    def _attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **given: Any
    ) -> tuple[Tensor, None]:
        """Run the model's own attention with float32 scores, as all our kernels have them."""
        exact = [each.to(torch.float32, copy=True) for each in (q, k, v)]
        # Huge values of q and k, as Qwen2's biases make, would be rounded alike in both twins.
        for each in exact[:2]:
            each[TWIN] = self._nudged(each[TWIN], torch.finfo(q.dtype).eps / 2)
        return self._eager(module, *exact, mask, **given)[0].to(q.dtype), None

    def _nudged(self, x: Tensor, share: float) -> Tensor:
        moves = torch.empty(x.shape).uniform_(-share, share, generator=self._dice)
        return x.float() * (1 + moves.to(x.device))


def sizes(rows: Tensor) -> Tensor:
    lengths: Tensor = rows.flatten(1).norm(dim=1)
    return lengths


def changes(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Measure, for each row, what each state adds to the one before it, and the logits' spread."""
    *states, logits = outputs
    added = [state - before for before, state in pairwise([torch.zeros(()), *states])]
    return [sizes(each) for each in (*added, logits - logits.mean(1, keepdim=True))]


def _attention(*inputs: Any, attend: Any, **given: Any) -> Any:
    return attend(*inputs, **given)


def _round_twin(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    x = inputs[0].clone()
    groups = x[TWIN].float().unflatten(1, (-1, INPUT_GROUP))
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-30) / 127
    x[TWIN] = ((groups / scales).round() * scales).flatten(1)
    return x


@contextlib.contextmanager
def _narrowed(config: Any, window: int) -> Iterator[None]:
    if not (own := getattr(config, "sliding_window", None)):
        yield
        return
    config.sliding_window = min(own, window)
    try:
        yield
    finally:
        config.sliding_window = own
