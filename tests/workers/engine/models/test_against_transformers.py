"""In float32, greedy output is that of transformers' generate(), token for token."""

from typing import NamedTuple

import pytest
import torch

from tests.workers.engine.rig import NEEDS_GPU, Reference, Rig, finish, random_prompt, tokens_of
from tokenspool.tasks.jobs.spec import JobSpec

FUSED = ["llama", "llama3", "qwen2", "qwen3", "mistral", "gemma3_text", "qwen2_moe"]
GENERAL = ["gpt2", "unfused_gemma2", "unfused_gpt_oss"]
CASES = [
    pytest.param((name, kernels, device), id=f"{name}-{label}", marks=marks)
    for name in [*FUSED, *GENERAL, "smollm2"]
    for label, kernels, device, marks in [
        ("native", "auto", "cpu", [pytest.mark.slow] if name == "smollm2" else []),
        ("plain", "plain", "cpu", [pytest.mark.slow] if name == "smollm2" else []),
        ("cuda", "plain", "cuda", NEEDS_GPU),
    ]
    if (name, device) != ("smollm2", "cuda")  # The GPU's tests need no network.
]
STORIES = [
    "Once upon a time, in a small village at the foot of a very tall mountain, there lived an old "
    "clockmaker who had never in his life been late for",
    "The three primary colours are",
    "def fibonacci(n):\n    '''The n-th Fibonacci number.'''\n",
]


class Case(NamedTuple):
    rig: Rig
    specs: list[JobSpec]
    expected: list[tuple[list[int], list[float]]]

    def check(self, engine, which=slice(None)):
        jobs = [self.rig.job(i, spec, eos_ids=()) for i, spec in enumerate(self.specs[which])]
        results = finish(engine, jobs)
        for outputs, (tokens, logprobs) in zip(results, self.expected[which], strict=True):
            assert tokens_of(outputs) == tokens
            # A small fault, such as a window one too wide, need not change the likeliest token.
            assert [each.logprobs.logprob for each in outputs] == pytest.approx(logprobs, abs=1e-3)
        return results


def answer(reference, spec):
    tokens = reference.greedy(spec.prompt, spec.max_tokens)
    logits = reference.logits(spec.prompt + tokens[:-1])[-len(tokens) :]
    return tokens, logits.log_softmax(1).amax(1).tolist()


@pytest.fixture(scope="module")
def answers():
    """Only the answers are kept, since a real model's reference is large."""
    return {}


@pytest.fixture(scope="module", params=CASES)
def case(request, checkpoint, answers):
    name, kernels, device = request.param
    rig = Rig(checkpoint(name), kernels, device=torch.device(device))
    assert rig.model.name == ("transformers" if name in GENERAL else "fused")
    assert rig.model.kernels.name.startswith("native" if kernels == "auto" else "plain")
    if name == "smollm2":
        specs = [JobSpec(rig.tokenizer.encode(story).ids[:30], 6, logprobs=0) for story in STORIES]
    else:
        specs = [JobSpec(random_prompt(size, size), 24, logprobs=0) for size in (45, 1, 16)]
    if name not in answers:
        reference = Reference(checkpoint(name))
        answers[name] = [answer(reference, spec) for spec in specs]
    assert len(set(answers[name][0][0])) > 4, "a loop would hide most faults"
    return Case(rig, specs, answers[name])


def test_a_job_alone_matches_and_so_does_its_repeat_after_a_prefix_hit(case):
    engine = case.rig.engine()
    (first,) = case.check(engine, slice(1))
    (repeat,) = case.check(engine, slice(1))
    assert first[0].cached_tokens == 0
    assert repeat[0].cached_tokens >= 16


def test_jobs_in_a_mixed_batch_match(case):
    case.check(case.rig.engine())


def test_prompts_computed_in_chunks_beside_decoding_match(case):
    case.check(case.rig.engine(step_tokens=13))


def test_preempted_jobs_match(case):
    pages = sum(-(-len(spec.prompt) // 16) for spec in case.specs)
    engine = case.rig.engine(kv_tokens=pages * 16)
    case.check(engine)
    assert engine.scheduler.preemptions
