"""Putting our linear layers in a model of transformers."""

import contextlib
from collections.abc import Iterator
from itertools import chain
from typing import Any

import transformers
from torch import nn

from tokenspool.workers.engine.kernels.interface import Kernels, Linear


@contextlib.contextmanager
def watching_linears(model: nn.Module) -> Iterator[dict[nn.Module, None]]:
    """Collect the linear layers that are called meanwhile. A model may read others' weights."""
    called: dict[nn.Module, None] = {}
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if type(module) in (nn.Linear, transformers.Conv1D):
                hook = module.register_forward_pre_hook(lambda each, _: called.setdefault(each))
                hooks.callback(hook.remove)
        yield called


def pack_linear(layer: Any, kernels: Kernels) -> Linear:
    weight = layer.weight.T if isinstance(layer, transformers.Conv1D) else layer.weight
    layer.forward = packed = kernels.linear(weight, layer.bias)
    # Models read their weights' type and device, so an empty one stays.
    layer.weight = nn.Parameter(weight.new_empty(0), requires_grad=False)
    return packed


def unmap_checkpoint(model: nn.Module) -> None:
    """Copy what was not packed, since one view keeps the whole checkpoint mapped."""
    for tensor in chain(model.parameters(), model.buffers()):
        tensor.data = tensor.data.clone()
