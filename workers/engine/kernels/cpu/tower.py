"""The native kernels inside a vision tower of transformers.

They serve one caller at a time, so the work comes in pieces between which a step can run. A row's
bits depend neither on those pieces nor on the number of threads.
"""

import ctypes
from array import array
from ctypes import byref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tokenspool.workers.engine.kernels.cpu import structs
from tokenspool.workers.engine.kernels.cpu.kernels import NativeKernels
from tokenspool.workers.engine.kernels.cpu.linear import NativeLinear
from tokenspool.workers.engine.kernels.cpu.memory import address, check, floats
from tokenspool.workers.engine.kernels.interface import KvShape
from tokenspool.workers.engine.pages import pages_for

# The multiplications of one piece: some 15 ms on two cores with bfloat16.
PIECE_PRODUCTS = 5 * 10**9
MIN_PIECE_ROWS = 32
TANH_GELUS = ("GELUTanh", "NewGELUActivation")
USUAL_LAYERS = tuple(f"{each}EncoderLayer" for each in ("CLIP", "Idefics3", "Siglip", "SmolVLM"))


def use_native_layers(tower: nn.Module, kernels: NativeKernels) -> None:
    """Pack the linear layers. All else is copied out of the checkpoint's map, in float32."""
    for module in tower.modules():
        layer: Any = module
        if type(module) is nn.Linear:
            layer.forward = partial(_multiply, kernels.linear(layer.weight, layer.bias))
            layer.weight = nn.Parameter(torch.empty(0), requires_grad=False)
        elif _cuts_patches(layer):
            packed = kernels.linear(layer.weight.flatten(1), layer.bias)
            layer.forward = partial(_embed_patches, packed, layer.stride[0])
            layer.weight = nn.Parameter(torch.empty(0), requires_grad=False)
        elif type(module) is nn.LayerNorm and layer.bias is not None:
            layer.forward = partial(_norm, kernels.library, layer)
        elif type(module).__name__ in TANH_GELUS:
            layer.forward = partial(_gelu, kernels.library)
        elif type(module).__name__ in USUAL_LAYERS:
            layer.forward = partial(_run_layer, kernels.library, layer)
    for tensor in (*tower.parameters(), *tower.buffers()):
        tensor.data = tensor.data.to(
            torch.float32 if tensor.is_floating_point() else None, copy=True
        )


def _run_layer(
    library: ctypes.CDLL, layer: Any, hidden_states: Tensor, *_: Any, **__: Any
) -> Tensor:
    """Do as transformers does, with the residuals added on all threads."""

    def add(change: Tensor, x: Tensor) -> Tensor:
        library.add_into(address(change), address(x), x.numel() // x.shape[-1], x.shape[-1])
        return change

    x = floats(hidden_states)
    x = add(layer.self_attn(layer.layer_norm1(x))[0], x)
    return add(layer.mlp(layer.layer_norm2(x)), x)


def _multiply(layer: NativeLinear, x: Tensor) -> Tensor:
    rows = floats(x.reshape(-1, layer.inputs))
    out = rows.new_empty(len(rows), layer.outputs)
    most = max(MIN_PIECE_ROWS, PIECE_PRODUCTS // (layer.inputs * layer.outputs))
    for own, to in zip(rows.split(most), out.split(most), strict=True):
        check(layer.library.linear(byref(layer.struct), own.data_ptr(), len(own), to.data_ptr()))
    return out.view(*x.shape[:-1], -1)


def _cuts_patches(layer: Any) -> bool:
    if type(layer) is not nn.Conv2d or layer.padding not in ("valid", (0, 0)):
        return False
    return len({*layer.kernel_size, *layer.stride}) == 1


def _embed_patches(layer: NativeLinear, edge: int, pixels: Tensor) -> Tensor:
    patches = pixels.unfold(2, edge, edge).unfold(3, edge, edge).permute(0, 2, 3, 1, 4, 5)
    return _multiply(layer, patches.flatten(3)).permute(0, 3, 1, 2)


def _norm(library: ctypes.CDLL, layer: nn.LayerNorm, x: Tensor) -> Tensor:
    x, width = floats(x), len(layer.weight)
    out = torch.empty_like(x)
    tensors = map(address, (x, layer.weight, layer.bias, out))
    library.layer_norm(*tensors, x.numel() // width, width, layer.eps)
    return out


def _gelu(library: ctypes.CDLL, x: Tensor) -> Tensor:
    """It works in place: in a tower, nothing else reads what an activation is given."""
    x = floats(x)
    library.gelu_tanh(x.data_ptr(), x.numel())
    return x


class FullAttention:
    """Attention in which every row sees all rows."""

    def __init__(self, kernels: NativeKernels):
        self._kernels, self._pages = kernels, array("i")
        self._kv: Any = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Take [images, heads, rows, size], and return [images, rows, heads, size]."""
        _, heads, rows, size = q.shape
        if pages_for(rows) > len(self._pages):
            self._kv = self._kernels.kv_layer(KvShape(heads, size, size), pages_for(rows))
            self._pages = array("i", range(pages_for(rows)))
        q, k, v = (floats(each.transpose(1, 2)) for each in (q, k, v))
        out, library, kv = torch.empty_like(q), self._kernels.library, byref(self._kv.struct)
        options, pages = structs.Attention(heads, 0, scale), self._pages.buffer_info()[0]
        most = max(MIN_PIECE_ROWS, PIECE_PRODUCTS // (2 * rows * heads * size))
        for queries, keys, values, mixed in zip(q, k, v, out, strict=True):
            library.store_all(kv, rows, keys.data_ptr(), values.data_ptr())
            for own, to in zip(queries.split(most), mixed.split(most), strict=True):
                piece = (own.data_ptr(), len(own), to.data_ptr())
                check(library.attend_to_all(kv, byref(options), pages, rows, *piece))
        return out
