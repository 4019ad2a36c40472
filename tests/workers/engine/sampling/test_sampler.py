"""Samples follow the distribution that transformers' logits processors give."""

from dataclasses import replace

import pytest
import torch
import transformers

from tests.workers.engine.rig import CPU, KERNEL_DIR, NEEDS_GPU, random_prompt, tokens_of
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.engine.kernels.cpu.build import runnable_sets
from tokenspool.workers.engine.kernels.cpu.kernels import NativeKernels
from tokenspool.workers.engine.kernels.plain import PlainKernels
from tokenspool.workers.engine.sampling.sampler import Sampler, adjust

SAMPLES = 4000
# Some dozens of likely tokens, scattered over several blocks.
LOGITS = 3 - 0.08 * torch.randperm(600, generator=torch.Generator().manual_seed(0))
LIKELIEST = LOGITS.argsort(descending=True).tolist()
BASE = JobSpec([*LIKELIEST[:2], LIKELIEST[-1]], 10, temperature=1.0)


@pytest.fixture(scope="module", params=["native", "cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def kernels(request):
    if request.param == "native":
        return NativeKernels(runnable_sets()[0], torch.float32, 1, KERNEL_DIR)
    return PlainKernels(torch.device(request.param), torch.float32)


def adjusted(spec, generated=(), eos_ids=(), device=CPU):
    sampler, logits = Sampler(spec, eos_ids), LOGITS[None].to(device, copy=True)
    for token in generated:
        sampler.record(token)
    sampler.prepare(logits.shape[1])
    adjust(logits, {0: sampler})
    return sampler.params, logits


def test_many_biases_stay_on_the_device_and_give_the_same_logits(monkeypatch):
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_tokens": 9}
    spec = replace(BASE, logit_bias={t: t / 50 - 4 for t in range(400)}, **penalties)
    generated = [BASE.prompt[0], 7, 7, 500]
    _, uploaded = adjusted(spec, generated, eos_ids=[3])
    monkeypatch.setattr(f"{Sampler.__module__}.MAX_UPLOADED_EDITS", 100)
    assert torch.equal(adjusted(spec, generated, eos_ids=[3])[1], uploaded)
    assert not Sampler(spec, ()).edits.tokens


def transformers_distribution(spec):
    steps = [
        spec.logit_bias
        and transformers.SequenceBiasLogitsProcessor({(t,): b for t, b in spec.logit_bias.items()}),
        transformers.RepetitionPenaltyLogitsProcessor(spec.repetition_penalty),
        transformers.TemperatureLogitsWarper(spec.temperature),
        spec.top_k and transformers.TopKLogitsWarper(spec.top_k),
        spec.top_p < 1 and transformers.TopPLogitsWarper(spec.top_p),
        spec.min_p and transformers.MinPLogitsWarper(spec.min_p),
    ]
    process = transformers.LogitsProcessorList(filter(None, steps))
    return process(torch.tensor([spec.prompt]), LOGITS[None].clone())[0].softmax(0)


def assert_sampled_from(tokens, distribution):
    """A chi-squared test at five deviations, with the rare tokens taken as one."""
    counts = torch.bincount(torch.tensor(tokens), minlength=len(distribution))
    expected = distribution * len(tokens)
    common = expected >= 10
    assert not counts[expected == 0].any()
    assert counts[common].all()
    surprise = ((counts - expected)[common] ** 2 / expected[common]).sum()
    surprise += (counts - expected)[~common].sum() ** 2 / (expected[~common].sum() + 1)
    assert surprise < common.sum() + 5 * (2 * common.sum()).sqrt()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 2.0, "top_k": 12},
        {"top_p": 0.8},
        {"temperature": 1.5, "top_p": 0.3},
        {"min_p": 0.05},
        {"temperature": 1.4, "top_k": 40, "top_p": 0.85, "min_p": 0.08},
        {
            "repetition_penalty": 1.3,
            "logit_bias": {LIKELIEST[0]: 2.0, LIKELIEST[90]: 7.0},
            "top_p": 0.9,
        },
    ],
    ids=lambda options: "+".join(options) or "unchanged",
)
def test_a_jobs_samples_follow_transformers_distribution(kernels, options):
    spec = replace(BASE, **options)
    _, logits = adjusted(spec, device=kernels.device)
    # Adjusting logits is the slow part, and the same for each draw.
    params = list(map(Sampler(spec, ()).params_after, range(SAMPLES)))
    tokens = kernels.sample(logits.expand(SAMPLES, -1), params)
    assert_sampled_from(tokens, transformers_distribution(spec))


def test_first_samples_of_neighbouring_seeds_follow_it_too(kernels):
    params = [adjusted(replace(BASE, seed=seed))[0] for seed in range(SAMPLES)]
    tokens = kernels.sample(LOGITS.to(kernels.device).expand(SAMPLES, -1), params)
    assert_sampled_from(tokens, transformers_distribution(BASE))


def test_presence_and_frequency_penalties_count_generated_tokens_only():
    _, logits = adjusted(replace(BASE, presence_penalty=0.5, frequency_penalty=0.25), [7, 9, 7, 7])
    expected = LOGITS.clone()
    expected[7] -= 0.5 + 3 * 0.25
    expected[9] -= 0.5 + 0.25
    assert torch.allclose(logits[0], expected)


def test_a_repetition_penalty_gives_transformers_greedy_output(rig, reference_of):
    spec = JobSpec(random_prompt(30), 40, repetition_penalty=1.5)
    expected = reference_of("llama").greedy(spec.prompt, 40, repetition_penalty=1.5)
    assert tokens_of(rig.alone(spec)) == expected != reference_of("llama").greedy(spec.prompt, 40)


@pytest.mark.parametrize(("generated", "banned"), [([5], [3, 4]), ([5, 5], [])])
def test_every_eos_is_banned_until_min_tokens(generated, banned):
    _, logits = adjusted(replace(BASE, min_tokens=2), generated, eos_ids=[3, 4])
    assert logits[0].isinf().nonzero().flatten().tolist() == banned
