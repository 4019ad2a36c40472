"""A linear layer on the Triton kernels."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tokenspool.workers.engine.kernels.cuda import pointwise
from tokenspool.workers.engine.kernels.cuda.products import Matrix, Product, Products, Rows, padded
from tokenspool.workers.engine.kernels.interface import Activation


@dataclass(frozen=True)
class TritonLinear:
    """Inside a decoder its neighbours' kernels round its inputs and finish its product."""

    matrix: Matrix
    activation: Activation
    products: Products

    @property
    def takes(self) -> torch.dtype:
        return self.matrix.values.dtype

    def take(self, x: Tensor) -> Rows:
        return pointwise.activate(Product(x), Activation.NONE, self.takes)

    def multiply(self, x: Rows) -> Product:
        return self.products(x, self.matrix)

    def __call__(self, x: Tensor) -> Tensor:
        shape = (*x.shape[:-1], len(self.matrix.values) // (2 if self.activation else 1))
        if not (rows := len(x := x.flatten(0, -2))):
            return x.new_empty(shape)
        with current(x.device):
            product = self.multiply(self.take(functional.pad(x, (0, 0, 0, padded(rows) - rows))))
            return pointwise.activate(product, self.activation, x.dtype).values[:rows].view(shape)

    def rows(self, indices: Tensor) -> Tensor:
        return functional.embedding(indices, self.matrix.values)


def current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make `device` current, since Triton launches there wherever its arguments lie."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
