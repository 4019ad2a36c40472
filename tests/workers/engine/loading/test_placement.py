"""Weights go to their devices, or are refused unread. Numbered CPUs stand in for GPUs."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from tests.tiny_models import SIZES
from tests.workers.engine.rig import CPU, KERNEL_DIR, random_prompt, tokens_of
from tokenspool.errors import StartError
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.engine.loading.loader import LoadOptions, load
from tokenspool.workers.engine.loading.placement import Placement, spread
from tokenspool.workers.engine.loading.weights import read_weights
from tokenspool.workers.engine.models.meta import META

OPTIONS = LoadOptions(CPU, KERNEL_DIR, kernels="plain")
TWO = replace(OPTIONS, more_devices=(torch.device("cpu:1"),))


@pytest.mark.parametrize(
    ("rooms", "counts"), [([10, 10], [16, 16]), ([10, 30], [8, 24]), ([-5, 9, 9], [1, 16, 15])]
)
def test_layers_are_spread_in_runs_by_each_devices_room(rooms, counts):
    assert spread(32, rooms) == [home for home, count in enumerate(counts) for _ in range(count)]


@pytest.mark.parametrize("name", ["llama3", "gemma3_text", "gpt2"])
def test_a_spread_model_gives_the_same_tokens_and_its_shares_add_up(rig_of, monkeypatch, name):
    rig, spec = rig_of(name, "plain"), JobSpec(random_prompt(20), 8)
    expected, whole = tokens_of(rig.alone(spec)), rig.loaded
    loaded = load(rig.folder, TWO)
    monkeypatch.setattr(rig, "model", loaded.model)
    assert tokens_of(rig.alone(spec)) == expected
    first, second = loaded.shards
    assert first.kv.per_token == second.kv.per_token == whole.kv.per_token / 2
    assert first.weights_bytes > second.weights_bytes > 0
    assert loaded.weights_bytes == whole.weights_bytes


def test_a_layer_gets_its_weights_and_all_its_inputs_on_its_own_device(checkpoint, monkeypatch):
    source = read_weights(checkpoint("llama"), torch.float32)
    Placement((CPU, META), (0, 0), (0, 1)).move(source, torch.float16)
    elsewhere = {name for name, weight in source.named_parameters() if weight.is_meta}
    assert elsewhere == {name for name, _ in source.named_parameters() if ".layers.1." in name}
    assert {weight.dtype for weight in source.parameters()} == {torch.float16}
    # Mixing devices inside the layer would raise another error, before its output is sent back.
    with pytest.raises(NotImplementedError, match="Cannot copy out of meta tensor"):
        source(torch.tensor([[1, 2, 3]]), use_cache=False)


def test_a_tied_head_stays_tied_when_it_is_moved(checkpoint):
    source = read_weights(checkpoint("llama3"), torch.float32)
    Placement((META,), (0,)).move(source)
    assert source.lm_head.weight is source.model.embed_tokens.weight
    assert source.lm_head.weight.is_meta


def test_weights_that_cannot_fit_are_refused_before_they_are_read(tmp_path):
    AutoConfig.for_model("llama", **SIZES | {"vocab_size": 2**36}).save_pretrained(tmp_path)
    with pytest.raises(StartError, match=r"32768\.00 GiB of weights do not fit on cpu.*--dtype"):
        load(tmp_path, OPTIONS)


def test_so_are_weights_beyond_the_workers_share(checkpoint):
    with pytest.raises(StartError, match="Try a higher --memory-fraction"):
        load(checkpoint("llama"), replace(OPTIONS, memory_fraction=1e-6))


@pytest.mark.parametrize(
    ("first", "more", "reason"),
    [
        ("cpu", ["cpu:1", "cpu:2"], "3 devices for 2 layers"),
        ("cuda:0", ["cuda:0"], "name different GPUs"),
        ("cpu", ["cuda:0"], "name different GPUs"),
        ("cuda:99", [], "There is no cuda:99"),
    ],
)
def test_devices_that_cannot_hold_a_model_are_refused(checkpoint, first, more, reason):
    options = LoadOptions(torch.device(first), KERNEL_DIR, more_devices=(*map(torch.device, more),))
    with pytest.raises(StartError, match=reason):
        load(checkpoint("llama"), options)
