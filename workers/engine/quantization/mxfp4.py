"""MXFP4 in the one layout. Twice an FP4 value is an integer from -12 to 12, which 5 bits hold."""

import torch
from torch import Tensor

from tokenspool.workers.engine.quantization.weight import Format, QuantizedRows

FORMAT = Format(5, 32)
DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12)
CODES = torch.tensor([16 + sign * each for sign in (1, -1) for each in DOUBLED], dtype=torch.uint8)
# Half of each power of two. float16 has those from 2 ** -24 to 2 ** 15: it makes a smaller one 0,
# whose weights are all below 4e-7, and a larger one infinite, which the readers refuse.
SCALES = torch.tensor([2.0 ** (exponent - 128) for exponent in range(256)]).half()


def mxfp4_rows(nibbles: Tensor, exponents: Tensor) -> QuantizedRows:
    """Convert uint8 [rows, inputs] of FP4 values and [rows, blocks] of E8M0 scales."""
    codes = CODES.index_select(0, nibbles.flatten().int()).view(nibbles.shape)
    return QuantizedRows(FORMAT, codes, SCALES[exponents.int()])
