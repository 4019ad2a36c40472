"""From the states of a text's tokens to its vector: the pooling, and the modules after it."""

from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear, normalize

from tokenspool.workers.engine.loading.errors import UnsupportedModelError
from tokenspool.workers.pooling.recipe import MODULE_WEIGHTS, Module, Recipe

Layer = Callable[[Tensor], Tensor]


class Head:
    """It computes in float32, whatever the model's type."""

    def __init__(self, recipe: Recipe, device: torch.device):
        self._recipe = recipe
        self._layers = [_layer(module, device) for module in recipe.modules]

    def __call__(self, states: Tensor, mask: Tensor) -> Tensor:
        """`states` is [texts, tokens, width], and `mask` is false for the padding on the right.

        For a recipe that has no pooling, it is the checkpoint's own scores.
        """
        vectors = states.float()
        if modes := self._recipe.pooling:
            vectors = torch.cat([_pool(mode, vectors, mask) for mode in modes], dim=1)
        for layer in self._layers:
            vectors = layer(vectors)
        return vectors[:, : self._recipe.truncate_dim]


def _pool(mode: str, states: Tensor, mask: Tensor) -> Tensor:
    if mode == "cls":
        return states[:, 0]
    if mode == "lasttoken":
        return states[torch.arange(len(states), device=states.device), mask.sum(1) - 1]
    if mode == "max":
        return states.masked_fill(~mask[..., None], -torch.inf).amax(1)
    weights = (mask.cumsum(1) * mask if mode == "weightedmean" else mask).float()
    total = weights.sum(1, keepdim=True)
    sums = torch.bmm(weights[:, None], states)[:, 0]
    return sums / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _layer(module: Module, device: torch.device) -> Layer:
    if module.kind == "Normalize":
        return normalize
    if module.kind == "Activation":
        return _activation(module.config["activation_function"])
    if not module.weights:
        raise UnsupportedModelError(f"{module.folder.name} has no {' or '.join(MODULE_WEIGHTS)}")
    stored = transformers.modeling_utils.load_state_dict(str(module.weights))
    weights = {name: each.to(device, torch.float32) for name, each in stored.items()}
    if module.kind == "LayerNorm":
        return lambda x: layer_norm(x, x.shape[1:], weights["norm.weight"], weights["norm.bias"])
    activation = _activation(module.config.get("activation_function", "torch.nn.Tanh"))

    def dense(x: Tensor) -> Tensor:
        y = activation(linear(x, weights["linear.weight"], weights.get("linear.bias")))
        if not module.config.get("use_residual"):
            return y
        return y + (linear(x, weights["residual.weight"]) if "residual.weight" in weights else x)

    return dense


def _activation(named: str) -> Layer:
    """Find one of torch's own activations. A model's files never choose what is imported."""
    name = named.rpartition(".")[2]
    if not named.startswith("torch.nn.") or name not in (
        "Identity",
        *nn.modules.activation.__all__,
    ):
        raise UnsupportedModelError(f"its activation, {named}, is not one of torch's")
    made: Layer = getattr(nn, name)()
    return made
