"""The check of a model's bits passes the native kernels, and finds each way of losing them."""

import pytest
import torch

from tokenspool.workers.engine.loading.exactness import TRIALS, first_fault, load_exactly

TRIAL = TRIALS[0]
FAULTS = {
    "with a prompt's chunks": lambda spans: spans[0].position and spans[0].rows > 100,
    "in decoding": lambda spans: len(spans) == spans[0].rows == 1,
    "in a draft": lambda spans: 1 < spans[0].rows < 32 and len(spans) == 1,
    "beside others": lambda spans: len(spans) == 3,
    "in a crowd": lambda spans: len(spans) == TRIAL.crowd,
}


def spoil(monkeypatch, model, is_spoiled):
    def forward(batch, sound=model.forward):
        logits = sound(batch)
        if is_spoiled(batch.spans):
            logits[-1, -1] = logits[-1, -1].nextafter(torch.tensor(99.0))
        return logits

    monkeypatch.setattr(model, "forward", forward)


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_the_native_kernels_hold_every_bit(rig_of, name):
    assert first_fault(rig_of(name).model, 300, TRIAL) is None


@pytest.mark.parametrize("way", FAULTS)
def test_one_bit_of_one_logit_is_found(rig, monkeypatch, way):
    spoil(monkeypatch, rig.model, FAULTS[way])
    assert first_fault(rig.model, 300, TRIAL) == f"a token's logits change {way}"


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("a bit", "logits change beside others"),
        ("no memory", "memory ran out"),
        ("little memory", ""),
    ],
)
def test_a_worker_that_cannot_prove_it_serves_with_cublas_and_says_so(
    rig, monkeypatch, caplog, fault, warning
):
    def is_spoiled(spans):
        if fault == "no memory" or (fault == "little memory" and spans[0].rows > 1000):
            raise torch.OutOfMemoryError
        return fault == "a bit" and len(spans) == 3

    choices = []
    monkeypatch.setattr(rig.model.kernels, "allow_cublas", choices.append, raising=False)
    spoil(monkeypatch, rig.model, is_spoiled)
    assert load_exactly(lambda: rig.loaded).is_exact == (not warning)
    assert choices == ([False, True] if warning else [])
    assert ("is not exact" in caplog.text) == bool(warning)
    assert warning in caplog.text
