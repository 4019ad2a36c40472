"""Random quantized matrices in every format, and activations that bytes hold exactly."""

from itertools import product

import torch

from tokenspool.workers.engine.quantization.weight import (
    Format,
    Offset,
    QuantizedRows,
    QuantizedWeight,
)

BITS = (4, 5, 6, 8)
FORMATS = [
    *(Format(*each) for each in product(BITS, (32, 128), Offset)),
    *(Format(bits, 256, Offset.MINIMUM, 32) for bits in BITS),
    *(Format(6, block, Offset.CENTRE, 16) for block in (64, 256)),
]


def random_weight(form, outputs, inputs, order=None, code=None):
    """A matrix of random codes, or of one `code`."""
    codes = torch.randint(2**form.bits, (outputs, inputs), dtype=torch.uint8)
    blocks = (outputs, inputs // form.block)
    arrays = [codes if code is None else codes.fill_(code), torch.randn(blocks).half() / 64]
    arrays[1][0, 0] = 2e-6  # a subnormal
    arrays.append(
        {
            Offset.CENTRE: None,
            Offset.ZERO_POINT: torch.randint(2**form.bits, blocks).half(),
            Offset.MINIMUM: torch.randn(blocks).half(),
        }[form.offset]
    )
    for wanted in (form.sub_block, form.sub_block and form.offset == Offset.MINIMUM):
        shape = (outputs, inputs // (form.sub_block or 1))
        arrays.append(torch.randint(-128, 128, shape, dtype=torch.int8) if wanted else None)

    def read(start, stop):
        return QuantizedRows(form, *(None if each is None else each[start:stop] for each in arrays))

    return QuantizedWeight(form, outputs, inputs, read, order)


def whole_activations(rows, inputs):
    """Floats that the kernels turn into bytes without loss: each group has a scale of its own."""
    codes = torch.randint(-127, 128, (rows, inputs // 32, 32)).float()
    codes[:, :, 5] = 127
    first, second = codes[..., ::2], codes[..., 1::2]
    first[(first + second).abs() > 127] *= -1  # Such a pair would set the scale for 8-bit weights.
    return (codes * 2.0 ** torch.randint(-9, -5, (rows, inputs // 32, 1))).flatten(1)
