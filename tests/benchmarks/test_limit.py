"""The limit that a race's rates are shares of."""

import pytest

from benchmarks.limit import Machine, limit
from benchmarks.workloads import WORKLOADS
from tests.tiny_gguf import save_as_gguf
from tests.tiny_models import save_tiny_model

UNBOUNDED = 1e30


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("limit") / "model")
    return str(folder), str(save_as_gguf(folder, folder.with_suffix(".gguf")))


def test_a_gguf_file_takes_the_same_arithmetic_as_its_checkpoint(models):
    machine = Machine(bytes_per_s=UNBOUNDED, flops=1e9, integer_ops={})
    checkpoint, file = (limit(machine, model, WORKLOADS["long"]) for model in models)
    assert file == pytest.approx(checkpoint)


def test_a_file_in_float32_takes_longer_to_read_than_bfloat16(models):
    machine = Machine(bytes_per_s=1e9, flops=UNBOUNDED, integer_ops={})
    in_bfloat16, in_float32 = (limit(machine, model, WORKLOADS["solo"]) for model in models)
    assert in_bfloat16 > 1.5 * in_float32
