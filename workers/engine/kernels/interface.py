"""What a model needs from a set of kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from tokenspool.workers.engine.batch import StepBatch
from tokenspool.workers.engine.kernels.sampling import SamplingParams
from tokenspool.workers.engine.quantization.weight import QuantizedWeight


class Activation(IntEnum):
    """What a gated linear layer applies to its gate. csrc/linear_call.h has the same numbers."""

    NONE = 0  # the layer is not gated
    SILU = 1
    GELU_TANH = 2
    # gpt-oss's: g * sigmoid(1.702 g) * (u + 1), with g at most 7, and u from -7 to 7
    CLAMPED_SILU = 3


class Linear(Protocol):
    def __call__(self, x: Tensor) -> Tensor: ...

    def rows(self, indices: Tensor) -> Tensor:
        """Look up rows of the weight, so that a tied embedding needs no copy of its own."""


@dataclass(frozen=True)
class KvShape:
    kv_heads: int
    key_size: int
    value_size: int
    window: int = 0  # how many tokens the layer needs to keep; 0 is all

    def pages(self, pages: int, window_pages: int | None) -> int:
        """Choose this layer's number of pages, from those of the two pools."""
        return window_pages if self.window and window_pages else pages

    @property
    def values_per_token(self) -> int:
        return self.kv_heads * (self.key_size + self.value_size)


@dataclass(frozen=True)
class Attention:
    """One layer's variant of attention. A window or softcap of 0 is none."""

    heads: int
    scale: float
    window: int = 0
    softcap: float = 0.0
    sinks: Tensor | None = None


class KvLayer(Protocol):
    """One layer's part of every page."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, batch: StepBatch, options: Attention
    ) -> Tensor:
        """Store k and v, and attend. All tensors are [rows, heads, size]."""


class Tap(NamedTuple):
    """Where the self-check takes a hidden state out, and puts the reference's in its place.

    Both tensors are fixed, so that a graph can hold them, and have at least a batch's rows.
    """

    made: Tensor
    given: Tensor

    def exchange(self, hidden: Tensor) -> None:
        self.made[: len(hidden)] = hidden
        hidden.copy_(self.given[: len(hidden)])


class Mlp(NamedTuple):
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Mixture:
    """An MLP that sends each token through a few of its experts, and adds up what they give.

    A token goes to the experts with the largest logits from the router, the lower number winning a
    tie. Their weights are the softmax of all the logits, or of theirs alone if it `renormalizes`.
    """

    router: Linear
    experts: Sequence[Mlp]
    chosen: int
    renormalizes: bool
    shared: Mlp | None = None  # every token goes through it too,
    shared_gate: Linear | None = None  # weighted by the sigmoid of this one output


@dataclass(frozen=True)
class DecoderLayer:
    """One layer of a fused model, as every set of kernels runs it.

    Attention and then the MLP each do: hidden += residual_scale * output_norm(f(norm(hidden))).
    Every norm is an RMS norm, and one that is None is left out.
    """

    qkv: Linear
    output: Linear
    mlp: Mlp | Mixture
    attention_norm: Tensor
    mlp_norm: Tensor
    # These apply to each head, unless they are as wide as all the heads together.
    query_norm: Tensor | None
    key_norm: Tensor | None
    shape: KvShape
    attention: Attention
    # Which of the model's frequencies are this layer's. With n of them, RoPE turns a head's first
    # n values with the next n, and leaves any others as they are.
    rope: range
    attention_output_norm: Tensor | None = None
    mlp_output_norm: Tensor | None = None
    residual_scale: float = 1.0
    tap: Tap | None = None  # after the layer


class Rope(NamedTuple):
    frequencies: Tensor  # those of each kind of layer, end to end
    scales: Tensor  # what multiplies each frequency's cosine and sine
    axes: Tensor | None = None  # which of a row's positions each follows, if not the first

    def to(self, device: torch.device) -> "Rope":
        axes = None if self.axes is None else self.axes.to(device)
        return Rope(self.frequencies.to(device), self.scales.to(device), axes)

    def at(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """From [axes, rows] of positions, give the cosines and sines as [rows, frequencies]."""
        own = positions[0, :, None] if self.axes is None else positions.T.index_select(1, self.axes)
        angles = own * self.frequencies
        return angles.cos() * self.scales, angles.sin() * self.scales


# From a batch's hidden state before some layers to that after them, which may have further rows
# and is good until the next call.
DecoderLayers = Callable[[Tensor, StepBatch], Tensor]


@dataclass(frozen=True)
class DecoderEnds:
    """What comes before and after the layers."""

    embedding: Linear
    rope: Rope
    norm: Tensor
    head: Linear
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float = 0.0  # after the scale; 0 is none
    tap: Tap | None = None  # after the embedding


class RunsDecoderLayers(Protocol):
    """Kernels that run a device's layers, and leave the embedding and the head to torch."""

    def decoder_layers(
        self, rope: Rope, layers: Sequence[DecoderLayer], pool: Sequence[KvLayer], eps: float
    ) -> DecoderLayers: ...


@runtime_checkable
class RunsWholeDecoder(Protocol):
    """Kernels that run a whole model in one call.

    A step's weights empty a CPU's caches, so each torch call around them is slow.
    """

    def decoder(
        self, ends: DecoderEnds, layers: Sequence[DecoderLayer], pool: Sequence[KvLayer], eps: float
    ) -> Callable[[StepBatch], Tensor]:
        """Build the function from a batch to its logits."""


@runtime_checkable
class RunsQuantized(Protocol):
    """Kernels that take quantized weights."""

    def quantized_linear(
        self,
        parts: Sequence[QuantizedWeight],
        bias: Tensor | None,
        activation: Activation = Activation.NONE,
    ) -> Linear:
        """Pack a linear layer whose outputs are those of up to three parts, of any formats.

        With an activation it has two parts: gate and up.
        """


@runtime_checkable
class RunsFp8(Protocol):
    """Kernels that take weights in FP8, and round each row of inputs to it with its own scale."""

    def fp8_linear(
        self,
        codes: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        activation: Activation = Activation.NONE,
    ) -> Linear:
        """Pack a linear layer from float8_e4m3fn codes and a float32 scale for each output."""


@runtime_checkable
class StacksExperts(Protocol):
    """Kernels that need a mixture's experts side by side in memory."""

    def stack(self, experts: Sequence[Mlp]) -> Sequence[Mlp]:
        """Copy the experts into one block, and return what a Mixture holds in their place."""


class Kernels(Protocol):
    name: str
    device: torch.device
    dtype: torch.dtype
    activation_dtype: torch.dtype

    def linear(
        self, weight: Tensor, bias: Tensor | None, activation: Activation = Activation.NONE
    ) -> Linear:
        """Pack a linear layer. With an activation f, gate lies above up, for f(gate) * up."""

    def kv_layer(self, shape: KvShape, pages: int) -> KvLayer: ...

    def sample(self, logits: Tensor, params: Sequence[SamplingParams]) -> list[int]:
        """Sample a token from each row of float32 logits, or NO_TOKEN if none can be."""


@runtime_checkable
class SamplesAsync(Protocol):
    """Kernels whose device runs apart from the host, so that the engine overlaps its steps."""

    def sample_async(self, logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
        """Queue what `sample` does, and leave the tokens on the device without waiting."""


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Compute the norm in the weight's type, which may be wider than that of x."""
    return torch.nn.functional.rms_norm(x.to(weight.dtype), weight.shape, weight, eps).to(x.dtype)
