import gguf
import numpy
import pytest

from tests.tiny_gguf import TensorType, quantize
from tokenspool.workers.engine.loading.gguf.blocks import BLOCK_TYPES, TYPE_NAMES


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_blocks_unpack_to_what_the_gguf_package_reads(name):
    kind, ours = TensorType[name], BLOCK_TYPES[name]
    stored = quantize(numpy.random.default_rng(0).normal(size=(37, 768)).astype("float32"), kind)
    rows = ours.unpack(stored)
    assert (ours.format.block, ours.size) == gguf.GGML_QUANT_SIZES[kind]
    assert int(rows.codes.max()) == (16 + 12 if name == "MXFP4" else 2**ours.format.bits - 1)
    numpy.testing.assert_array_equal(rows.dense().numpy(), gguf.dequantize(stored, kind))


def test_types_have_the_names_that_the_gguf_package_gives_them():
    assert {number: TensorType(number).name for number in TYPE_NAMES} == TYPE_NAMES
