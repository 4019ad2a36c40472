"""Which engines share a queue, and so may take over each other's jobs."""

import shutil

import pytest

from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers.checkpoints.description import describe_model
from tokenspool.workers.outside.description import describe_without_weights
from tokenspool.workers.outside.engines.interface import Served
from tokenspool.workers.outside.start import as_served


@pytest.fixture(scope="module")
def queue_of(tiny_model):
    model = describe_without_weights(WorkerSettings(model=str(tiny_model), name="m"))

    def queue(served, **settings):
        return as_served(model, served, WorkerSettings(model="owner/base", **settings)).queue

    return queue


@pytest.mark.parametrize(
    "path", ["owner/base", "/models/base/", "/hub/models--owner--base/snapshots/0123"]
)
def test_an_engine_with_the_same_checkpoint_shares_the_built_in_queue(queue_of, tiny_model, path):
    assert queue_of(Served(path)) == describe_model(tiny_model, "m", 370).queue


def test_other_weights_a_quantization_or_an_adapter_have_their_own_queue(queue_of):
    queues = [
        queue_of(Served("base")),
        queue_of(Served("base-AWQ")),
        queue_of(Served("base"), engine_quantization="fp8"),
        queue_of(Served("base", quantization="gguf:9:4")),
        queue_of(Served("base", quantization="gguf:9:8")),
        queue_of(Served("base", adapter="/adapters/sql")),
    ]
    assert len(set(queues)) == len(queues)


def test_folders_without_weights_are_told_apart_by_name(tiny_model, tmp_path):
    def queue(place):
        without = shutil.ignore_patterns("*.safetensors")
        folder = shutil.copytree(tiny_model, tmp_path / place, ignore=without)
        return describe_without_weights(WorkerSettings(model=str(folder), name="m")).queue

    assert queue("here/a") == queue("there/a") != queue("here/b")
