"""Calling csrc/search.h, which finds the codes of fewer than 8 bits that best fit some floats."""

from ctypes import Structure, byref, c_long, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from tokenspool.workers.engine.kernels.cpu.build import InstructionSet
from tokenspool.workers.engine.kernels.cpu.structs import open_library
from tokenspool.workers.engine.quantization.weight import GROUP, Format, Offset, QuantizedRows


class _Call(Structure):
    _fields_ = (("addresses", c_void_p * 8), ("sizes", c_long * 4))


class NativeSearch:
    """Every instruction set, and any number of threads, finds the same codes."""

    def __init__(self, instructions: InstructionSet, threads: int, cache: Path):
        self._library = open_library(instructions, threads, cache)

    def __call__(
        self, weights: Tensor, importance: Tensor, form: Format
    ) -> tuple[QuantizedRows, Tensor]:
        """Minimise the squared errors of finite weights, each times its column's importance.

        It also returns each row's energy: the sum of its squared weights times their importance.
        """
        rows, inputs = weights.shape
        if form != Format(form.bits, form.block, Offset.MINIMUM, GROUP) or inputs % form.block:
            raise ValueError(f"rows of {inputs} cannot be put into {form}")
        given = [each.float().contiguous() for each in (weights, importance.expand(inputs))]
        codes = torch.empty(rows, inputs, dtype=torch.uint8)
        scales = torch.empty(2, rows, inputs // form.block, dtype=torch.float32)
        multipliers = torch.empty(2, rows, inputs // GROUP, dtype=torch.int8)
        energies = torch.zeros(rows, dtype=torch.float32)
        arrays = (*given, codes, *scales, *multipliers, energies)
        addresses = tuple(each.data_ptr() for each in arrays)
        call = _Call(addresses, (rows, inputs, form.block, form.bits))
        if not self._library.search_codes(byref(call)):
            raise ValueError(f"a block of {form.block} is too long for the search")
        return QuantizedRows(form, codes, *scales.half(), *multipliers), energies
