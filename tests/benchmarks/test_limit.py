"""The limit that a race's rates are shares of."""

from dataclasses import replace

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


def test_a_token_pays_for_its_own_experts_and_a_crowd_reads_them_all(tmp_path):
    def rate(machine, work, experts, chosen):
        sizes = {"num_local_experts": experts, "num_experts_per_tok": chosen}
        model = save_tiny_model(tmp_path / f"{chosen} of {experts}", "mixtral", **sizes)
        return limit(machine, str(model), work)

    computing, reading = Machine(UNBOUNDED, 1e9, {}), Machine(1e9, UNBOUNDED, {})
    solo, crowd = WORKLOADS["solo"], replace(WORKLOADS["crowd"], clients=32)
    for machine, work, experts in [(computing, crowd, 2), (reading, solo, 2), (reading, crowd, 8)]:
        dense = rate(machine, work, experts, experts)
        assert rate(machine, work, 8, 2) == pytest.approx(dense, rel=0.01)
