"""A mixture's experts as modules of their own, where transformers stacks them into one tensor.

Each expert's matrices can then stay a map of their file, be quantized, or take an adapter, as any
other linear layer can. The router stays transformers' own.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tokenspool.workers.engine.kernels.interface import Activation
from tokenspool.workers.engine.kernels.plain import activate
from tokenspool.workers.engine.models.families import ACTIVATIONS, MixtureNames, family_of

MATRICES = ("gate_proj", "up_proj", "down_proj")


class GivenLinear(nn.Linear):
    """A linear layer that is given its weights. Making up thousands of them would take seconds."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None):
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias, False))


class Expert(nn.Module):
    def __init__(self, gate: nn.Module, up: nn.Module, down: nn.Module, activation: Activation):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = gate, up, down
        self._activation = activation

    def forward(self, x: Tensor, rows: Tensor) -> Any:
        both = torch.cat([self.gate_proj(x[rows]), self.up_proj(x[rows])], dim=1)
        return self.down_proj(activate(both, self._activation))


class Experts(nn.ModuleList):
    def __init__(self, experts: list[Expert], chosen: int):
        super().__init__(experts)
        self.chosen = chosen

    def forward(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        out = torch.zeros_like(x, dtype=torch.float32)
        for number in choices.unique().tolist():
            rows, places = (choices == number).nonzero().unbind(1)
            out[rows] += weights[rows, places, None].float() * self[number](x, rows)
        return out.to(x.dtype)


def split_experts(model: Any) -> Any:
    """Give a fused family's model its experts as views of the stacks, and return it."""
    family = family_of(model.config)
    if not family or not (names := family.mixture):
        return model
    activation = ACTIVATIONS[family.activation]
    for layer in model.model.layers:
        if (stacked := find(layer, names.experts)) is not None:
            stacks = {name: each.detach() for name, each in stacked.named_parameters()}
            experts = [
                Expert(GivenLinear(**gate), GivenLinear(**up), GivenLinear(**down), activation)
                for gate, up, down in unstack(stacks, names)
            ]
            layer.set_submodule(names.experts, Experts(experts, model.config.num_experts_per_tok))
    return model


def unstack(
    stacks: Mapping[str, Tensor], names: MixtureNames
) -> Iterator[tuple[dict[str, Tensor], ...]]:
    """Yield each expert's gate, up and down, as views by their names in a linear layer.

    The stack `down_proj` gives a `weight`, and `down_proj_bias` a `bias`.
    """

    def parts(matrix: str) -> dict[str, Tensor]:
        own = {k.removeprefix(matrix)[1:]: v for k, v in stacks.items() if k.startswith(matrix)}
        if (weight := own.pop("", None)) is not None:
            own["weight"] = weight.mT if names.interleaved else weight
        return own

    gate, up, down = {}, {}, parts("down_proj")
    for name, both in parts("gate_up_proj").items():
        halves = (both[:, ::2], both[:, 1::2]) if names.interleaved else both.chunk(2, dim=1)
        gate[name], up[name] = halves
    for number in range(min(map(len, [*gate.values(), *down.values()]), default=0)):
        yield tuple({name: each[number] for name, each in own.items()} for own in (gate, up, down))


def routers(model: Any) -> list[nn.Module]:
    """Return the modules that weigh experts. They are small and decide much, so they are floats."""
    family = family_of(model.config)
    if not family or not (names := family.mixture):
        return []
    paths = [path for path in (names.router, names.shared_gate) if path]
    return [own for layer in model.model.layers for path in paths if (own := find(layer, path))]


def find(module: nn.Module, path: str | None) -> Any:
    """Return the module at a path, or None where this layer has none."""
    found: Any = module if path else None
    for name in (path or "").split("."):
        found = getattr(found, name, None)
    return found
