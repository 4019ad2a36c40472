"""The warm-up meets every size of step, and leaves an engine that gives the same tokens."""

import pytest

from tests.workers.engine.rig import random_prompt
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.engine.drafts.model import DraftModel
from tokenspool.workers.engine.drafts.speculator import Speculation
from tokenspool.workers.engine.kernels.cuda.products import padded
from tokenspool.workers.engine.warm_up import warm_up


@pytest.mark.parametrize("step_tokens", [1, 272, 1030])
def test_it_runs_every_size_from_the_largest_down(rig, monkeypatch, step_tokens):
    sizes, forward = [], rig.model.forward
    monkeypatch.setattr(
        rig.model,
        "forward",
        lambda batch: sizes.append(padded(len(batch.tokens))) or forward(batch),
    )
    rig.model.allocate(1)
    seconds = warm_up(rig.model, step_tokens)
    assert list(dict.fromkeys(sizes)) == sorted(set(map(padded, range(1, step_tokens + 1))))[::-1]
    assert min(seconds) == 1
    assert max(seconds) >= min(step_tokens, 128)


def test_it_changes_no_token(rig, rig_of):
    spec, small = JobSpec(random_prompt(20), 20, logprobs=1), rig_of("qwen3").model
    expected = rig.alone(spec)
    speculation = Speculation(DraftModel(small, 2048, 300))
    assert (
        rig.alone(spec, rig.engine(overlap=True, warms_up=True, speculation=speculation))
        == expected
    )
