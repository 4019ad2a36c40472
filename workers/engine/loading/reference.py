"""What transformers' own pass makes of some sequences, and how far rounding moves each layer.

The first sequence has a twin at the end of the batch. Each layer gets the same input for both, but
rounds the twin's otherwise. What then differs between them is that layer's noise.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.hooks import RemovableHandle

from tokenspool.workers.engine.models.experts import Expert, find
from tokenspool.workers.engine.models.families import mixture_of
from tokenspool.workers.engine.models.states import watching_states
from tokenspool.workers.engine.quantization.fp8 import Fp8Weight, to_fp8
from tokenspool.workers.engine.quantization.modules import QuantizedLinear

ATTENTION_NAME = "tokenspool-reference"
TWIN = -1
# The native kernels give each group of so many inputs of a quantized matrix one scale.
INPUT_GROUP = 32


class Reference:
    """Its tensors are on the host, and begin with [sequences, tokens]."""

    def __init__(self, source: Any, sequences: list[list[int]], window: int, rounds_inputs: bool):
        """Run the sequences, with any sliding window narrowed to `window`.

        `rounds_inputs` says that the kernels round the inputs of a matrix of integers to 8 bits.
        All kernels round those of a matrix in FP8.
        """
        self.states: list[Tensor] = []  # after the embedding, and after each layer
        self.devices: list[torch.device] = []  # where each state was made
        # By the number of a mixture's state: the lead of the last chosen expert over the next.
        self._leads: dict[int, Tensor] = {}
        self._length, self._dice = len(sequences[0]), torch.Generator().manual_seed(0)
        options: dict[str, Any] = {"use_cache": False}
        code = sys.modules[type(source).__module__]
        self._eager: Any = getattr(code, "eager_attention_forward", None)
        if self._eager:
            transformers.AttentionInterface.register(ATTENTION_NAME, _attention)
            transformers.AttentionMaskInterface.register(
                ATTENTION_NAME, transformers.masking_utils.eager_mask
            )
            source.set_attn_implementation(ATTENTION_NAME)
            options["attend"] = self._attend
        # Each pass unpacks every quantized weight, so there is one. No token sees the padding.
        tokens = pad_sequence([*map(torch.tensor, [*sequences, sequences[0]])], batch_first=True)
        self._shape, self._twin_rows = tokens.shape, tokens.shape[1]
        with contextlib.ExitStack() as stack:
            stack.enter_context(_narrowed(source.config.get_text_config(), window))
            stack.enter_context(watching_states(source, self._keep))
            for hook in self._hooks(source, rounds_inputs):
                stack.enter_context(hook)
            self.logits: Tensor = source(tokens.to(source.device), **options).logits.cpu()

    def noise(self) -> Tensor:
        """Return the share that most of the twin's rows keep to, in each state and the logits."""
        outputs = [each[:, : self._length] for each in (*self.states, self.logits)]
        own = [each[0].float() for each in outputs]
        apart = [sizes(each[TWIN] - row) for each, row in zip(outputs, own, strict=True)]
        shares = (torch.stack(apart) / torch.stack(changes(own))).nan_to_num(0.0)
        positions = torch.arange(self._length)
        return self.without_ties(shares, positions * 0, positions).quantile(0.75, dim=1)

    def without_ties(self, errors: Tensor, sequences: Tensor, positions: Tensor) -> Tensor:
        """Drop from [states, rows] the errors that may come from another choice of experts.

        In each mixture, the half of the rows whose choice is clearest stands in for the other half.
        """
        kept, count = errors.clone(), errors.shape[1]
        for state, leads in self._leads.items():
            clearest = leads[sequences, positions].argsort(descending=True, stable=True)
            kept[state] = errors[state, clearest[torch.arange(count) // 2]]
        return kept.where(errors.isfinite(), errors)

    def _hooks(self, source: Any, rounds_inputs: bool) -> Iterator[RemovableHandle]:
        for module in source.modules():
            if isinstance(module, QuantizedLinear):
                if rounds_inputs or isinstance(module.weight, Fp8Weight):
                    yield module.register_forward_pre_hook(self._round_twin)
            elif isinstance(module, Expert):
                yield module.register_forward_pre_hook(self._enter_expert)
                yield module.register_forward_hook(self._leave_expert)
        if not (names := mixture_of(source.config)):
            return
        for layer in source.model.layers:
            if (experts := find(layer, names.experts)) and experts.chosen < len(experts):
                keep = partial(self._keep_lead, experts.chosen)
                yield find(layer, names.router).register_forward_hook(keep)

    def _keep_lead(self, chosen: int, _: nn.Module, __: Any, routed: tuple[Tensor, ...]) -> None:
        best = routed[0].float().topk(chosen + 1).values.cpu()
        self._leads[len(self.states)] = (best[:, -2] - best[:, -1]).view(self._shape)

    def _enter_expert(self, _: nn.Module, inputs: tuple[Tensor, Tensor]) -> None:
        x, rows = inputs
        self._twin_rows = int((rows >= len(x) - self._shape[1]).sum())

    def _leave_expert(self, *_: Any) -> None:
        self._twin_rows = self._shape[1]

    def _round_twin(self, module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        """Round the twin's rows, which are the last ones, as the kernels do."""
        x = inputs[0].clone(memory_format=torch.contiguous_format)
        rows = x.view(-1, x.shape[-1])
        twin = rows[len(rows) - self._twin_rows :]
        twin.copy_(
            to_fp8(twin).floats() if isinstance(module.weight, Fp8Weight) else _in_bytes(twin)
        )
        return x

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


def _in_bytes(rows: Tensor) -> Tensor:
    groups = rows.float().unflatten(1, (-1, INPUT_GROUP))
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-30) / 127
    return torch.flatten((groups / scales).round() * scales, 1)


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
