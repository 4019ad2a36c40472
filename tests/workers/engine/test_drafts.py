"""Drafts save steps, and change nothing that a job's reader sees."""

import random
import threading
from collections import defaultdict
from dataclasses import replace

import pytest
from llguidance import LLMatcher

from tests.tiny_gguf import save_as_gguf
from tests.tiny_models import EOS_ID, save_tiny_model
from tests.workers.engine.rig import (
    Rig,
    drain,
    pools_of,
    random_prompt,
    text_of,
    tokens_of,
)
from tokenspool.tasks.grammars.notes import GrammarNotes
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.engine.drafts import speculator
from tokenspool.workers.engine.drafts.costs import LearnedCosts, MeasuredCosts
from tokenspool.workers.engine.drafts.draft import Draft
from tokenspool.workers.engine.drafts.lookup import Lookup
from tokenspool.workers.engine.drafts.model import DraftModel
from tokenspool.workers.engine.drafts.speculator import Speculation
from tokenspool.workers.engine.results import Failure
from tokenspool.workers.engine.sampling import grammar as grammar_module
from tokenspool.workers.engine.sampling.grammar import Grammar
from tokenspool.workers.engine.sampling.pending import PendingTokens

SCHEMA = {
    "type": "object",
    "properties": {"once_upon": {"enum": ["a small cat", "the dog"]}, "age": {"type": "boolean"}},
    "required": ["once_upon", "age"],
    "additionalProperties": False,
}
FORM = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})
PHRASES = 'start: (" the cat" | " said hello" | /[0-9]/)+'
GRAMMARS = [FORM, PHRASES, GrammarNotes(is_wide=True).attach(PHRASES)]
# A large bias leaves two tokens to choose from, so that the job repeats itself, but not exactly.
REPETITIVE = {70: 30.0, 71: 30.0}
GPU = {1: 0.007, 128: 0.0075}  # a step's seconds by its rows
LOOP = JobSpec(random_prompt(10), 60, logit_bias={70: 100.0})


class Machine:
    """A clock that only forward passes move, each by what its rows cost."""

    def __init__(self, monkeypatch):
        self._monkeypatch, self.now = monkeypatch, 0.0

    def __call__(self):
        return self.now

    def runs(self, model, cost=lambda rows: 1.0):
        """Returns the rows of each pass that the model makes from now on."""
        forward, passes = model.forward, []

        def timed(batch):
            passes.append(len(batch.tokens))
            self.now += cost(passes[-1])
            return forward(batch)

        self._monkeypatch.setattr(model, "forward", timed)
        return passes


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


@pytest.fixture(scope="module")
def twin(checkpoint):
    """The tiny Llama in bfloat16: as a draft model for float32, it is mostly right."""
    return Rig(checkpoint("llama"), dtype="bfloat16")


def quantized(folder, kind, family="llama"):
    rig = Rig(
        save_as_gguf(save_tiny_model(folder, family), folder / "model.gguf", lambda name: kind)
    )
    rig.folder = folder  # It has the tokenizer.
    return rig


def as_draft(rig, context=2048):
    return DraftModel(rig.model, context, rig.tokenizer.get_vocab_size())


def random_spec(dice):
    options = [
        {"temperature": dice.choice([0.3, 1.0]), "seed": dice.getrandbits(60)},
        {"top_p": 0.8, "top_k": 9, "min_p": 0.02},
        {"presence_penalty": 0.7, "frequency_penalty": 0.2},
        {"repetition_penalty": 1.3},
        {"logit_bias": dice.choice([REPETITIVE, {EOS_ID: 7.0}]), "min_tokens": dice.randrange(9)},
        {"logprobs": dice.randrange(3), "prompt_logprobs": dice.random() < 0.3},
        {"grammar": dice.choice(GRAMMARS)},
    ]
    chosen = {k: v for each in options if dice.random() < 0.4 for k, v in each.items()}
    shared = random_prompt(dice.choice([0, 0, 36]))
    prompt = shared + random_prompt(dice.randint(1, 20), dice.getrandbits(30))
    return JobSpec(prompt, dice.randint(10, 40), **chosen)


def cases_for(rig, dice, count):
    """Returns random specs, each with what it gives alone and without drafts."""
    cases = []
    for spec in (random_spec(dice) for _ in range(count)):
        outputs = rig.alone(spec)
        if dice.random() < 0.3 and (stop := text_of(outputs)[12:15]):
            spec = replace(spec, stop=[stop])
            outputs = rig.alone(spec)
        cases.append((spec, outputs))
    return cases


def guess_from_the_answers(monkeypatch, cases, dice):
    """Replace lookup with drafts that are right up to a random place, whatever the job is."""
    texts = [spec.prompt + tokens_of(outputs) for spec, outputs in cases]

    def draft(lookup, most):
        known = lookup._tokens
        rest = next(text[len(known) :] for text in texts if text[: len(known)] == known)
        right = (rest + random_prompt(most))[: dice.randint(0, most)]
        tokens = [token if dice.random() < 0.85 else dice.randrange(300) for token in right]
        return Draft(tokens, [1.0] * len(tokens))

    monkeypatch.setattr(Lookup, "draft", draft)


def run_with_takeovers(rig, engine, specs, dice):
    """Runs four jobs at a time. Returns each one's outputs, and how many were taken over."""
    waiting, outputs, takeovers = list(range(len(specs))), defaultdict(list), 0
    while waiting or engine.busy:
        running = [each.key for each in engine.scheduler.sequences]
        if waiting and len(running) < 4:
            key = waiting.pop()
            engine.add(rig.job(key, specs[key]))
        elif running and takeovers < 12 and dice.random() < 0.1:
            # The next worker has only some of the tokens that this one made.
            key, takeovers = dice.choice(running), takeovers + 1
            engine.remove(key)
            del outputs[key][max(0, len(outputs[key]) - dice.randrange(4)) :]
            engine.add(rig.job(key, specs[key], tokens_of(outputs[key])))
        for result in engine.step():
            outputs[result.key].append(result)
    return outputs, takeovers


def seen(outputs):
    return [each._replace(key=0, cached_tokens=0) for each in outputs]


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("bfloat16", "answers"),
        ("qwen2", "answers"),
        ("llama", "lookup"),
        ("llama", "model"),
        ("Q4_0", "model"),
        ("qwen2_moe", "answers"),
        ("Q8_0 experts", "answers"),
    ],
)
@pytest.mark.parametrize("overlap", [False, True], ids=["plain steps", "overlapped"])
def test_any_mix_of_jobs_gives_the_same_outputs_with_drafts_as_without(
    rig_of, twin, machine, monkeypatch, tmp_path, name, source, overlap
):
    special = {"bfloat16": lambda: twin, "Q4_0": lambda: quantized(tmp_path, name)}
    special["Q8_0 experts"] = lambda: quantized(tmp_path, "Q8_0", "granitemoe")
    rig, dice = special[name]() if name in special else rig_of(name), random.Random(name + source)
    cases = cases_for(rig, dice, 24)
    if source == "answers":
        guess_from_the_answers(monkeypatch, cases, dice)
    machine.runs(rig.model, lambda rows: dice.uniform(1, 1.2))
    speculation = Speculation(
        as_draft(twin) if source == "model" else None, machine, GPU if overlap else None
    )
    engine = rig.engine(160, 40, overlap=overlap, window_tokens=112, speculation=speculation)
    # Masks come when they come, so no two runs are quite alike, and one may lack a mishap.
    for _ in range(10):
        outputs, takeovers = run_with_takeovers(rig, engine, [spec for spec, _ in cases], dice)
        for key, (spec, expected) in enumerate(cases):
            assert seen(outputs[key]) == seen(expected), spec
        if takeovers and engine.scheduler.preemptions:
            break
    else:
        pytest.fail("no run had both a takeover and a preemption")
    assert 0 < engine.speculator.accepted < engine.speculator.drafted
    assert all(pages.free == pages.count for pages in pools_of(engine.scheduler))


def test_the_prefix_cache_holds_a_jobs_own_tokens_and_none_that_missed(twin, monkeypatch):
    spec = JobSpec(random_prompt(9), 70, logprobs=0)
    first = twin.alone(spec)
    next_turn = replace(spec, prompt=spec.prompt + tokens_of(first), max_tokens=4)
    expected = twin.alone(next_turn)
    guess_from_the_answers(monkeypatch, [(spec, first), (next_turn, expected)], random.Random(0))
    engine = twin.engine(speculation=Speculation())
    twin.alone(spec, engine)
    outputs = twin.alone(next_turn, engine)
    assert seen(outputs) == seen(expected)
    assert outputs[0].cached_tokens == 64


def test_a_job_that_repeats_itself_takes_few_steps_and_stops_at_its_length(rig, machine):
    steps = machine.runs(rig.model)
    engine = rig.engine(speculation=Speculation(clock=machine))
    outputs = rig.alone(LOOP, engine)
    assert (tokens_of(outputs), outputs[-1].finish_reason) == ([70] * 60, "length")
    assert len(steps) == 60 - engine.speculator.accepted < 20
    assert sum(steps) == len(LOOP.prompt) + 59


def test_forced_tokens_take_no_step_of_their_own(rig, machine, monkeypatch):
    monkeypatch.setattr(grammar_module, "MAX_FRESH_MASK_WAIT", 60)
    monkeypatch.setattr(grammar_module, "MAX_QUICK_MASK_SECONDS", 60)
    spec = JobSpec([5], 60, grammar='start: "once upon a time: " /[0-9]/ "; the end, " /[0-9]/')
    expected = rig.alone(spec)
    steps = machine.runs(rig.model, lambda rows: rows)
    assert rig.alone(spec, rig.engine(speculation=Speculation(clock=machine))) == expected
    assert len(steps) == 2
    assert len(expected) > 15


def test_a_draft_outlasts_a_late_mask_which_holds_up_no_other_job(rig, monkeypatch):
    spec = replace(LOOP, grammar="start: /[a-z]+/", max_tokens=6)
    expected = rig.alone(spec)
    monkeypatch.setattr(
        Lookup, "draft", lambda _, most: Draft(tokens_of(expected)[:most], [1.0] * most)
    )
    engine, job = rig.engine(speculation=Speculation()), rig.job(0, spec)
    job.grammar.mask.result()
    release, compute = threading.Event(), Grammar._compute_mask
    monkeypatch.setattr(Grammar, "_compute_mask", lambda self: release.wait(60) and compute(self))
    engine.add(job)
    early = engine.step()
    engine.add(rig.job(1, JobSpec([5], 1)))
    assert [each.key for each in early + engine.step()] == [0, 1]
    release.set()
    monkeypatch.setattr(rig.model, "forward", None)
    assert early + drain(engine) == expected


def test_drafts_stay_within_the_step_and_the_rows_of_logits_that_were_measured(
    rig, machine, monkeypatch
):
    steps = machine.runs(rig.model)
    rig.together([LOOP] * 3, rig.engine(1024, 12, speculation=Speculation(clock=machine)))
    assert max(steps) == 12
    monkeypatch.setattr(speculator, "MAX_SCORED_ROWS", 5)
    steps.clear()
    rig.together([LOOP] * 3, rig.engine(speculation=Speculation(clock=machine)))
    assert max(steps[1:]) == 3 + 5


@pytest.mark.parametrize("where", ["the step", "the draft model"])
def test_a_job_does_not_fail_for_the_memory_that_its_drafts_lack(rig, twin, machine, where):
    spec, refused = JobSpec([5], 30, logit_bias=REPETITIVE), []
    expected = rig.alone(spec)

    def cost(rows):
        if rows > 1 or where == "the draft model":
            refused.append(rows)
            raise MemoryError
        return 1.0

    machine.runs(rig.model if where == "the step" else twin.model, cost)
    engine = rig.engine(speculation=Speculation(as_draft(twin), machine))
    assert rig.alone(spec, engine) == expected
    assert refused


def test_a_fault_in_the_middle_of_a_draft_comes_after_the_tokens_before_it(rig, monkeypatch):
    monkeypatch.setattr(Lookup, "draft", lambda _, most: Draft([70] * most, [1.0] * most))
    engine, job = rig.engine(speculation=Speculation()), rig.job(0, LOOP)
    pieces = iter("abc")
    monkeypatch.setattr(job._completion, "advance", lambda token: (next(pieces), None))
    engine.add(job)
    *outputs, failure = engine.step()
    assert (text_of(outputs), type(failure)) == ("abc", Failure)
    assert drain(engine) == []


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_good_draft_model_saves_most_steps(rig, twin, machine, temperature):
    spec = JobSpec(random_prompt(100), 80, temperature=temperature, ignore_eos=True)
    steps = machine.runs(rig.model)
    machine.runs(twin.model, lambda rows: 0.05)
    rig.alone(spec, rig.engine(speculation=Speculation(as_draft(twin), machine)))
    assert len(steps) < 40


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("name", "cost", "most"), [("padded", 0.2, 100), ("twin", 1.5, 40)], ids=["wrong", "slow"]
)
def test_a_draft_model_that_does_not_pay_is_seldom_asked(
    rig, rig_of, twin, machine, name, cost, most, seed
):
    small = twin if name == "twin" else rig_of(name)
    machine.runs(rig.model)
    passes = machine.runs(small.model, lambda rows: cost)
    engine = rig.engine(speculation=Speculation(as_draft(small), machine))
    rig.alone(JobSpec([5], 300, temperature=1.0, seed=seed, ignore_eos=True), engine)
    assert 0 < len(passes) < most


def test_the_draft_model_computes_a_cached_prefix_once_and_keeps_to_its_context(rig, twin, machine):
    spec = JobSpec(random_prompt(200), 40, ignore_eos=True)
    machine.runs(rig.model)
    passes = machine.runs(twin.model, lambda rows: 0.05)
    engine = rig.engine(speculation=Speculation(as_draft(twin), machine))
    rig.alone(spec, engine)
    assert sum(passes) > 200 > 3 * max(passes)
    passes.clear()
    rig.alone(spec, engine)
    assert 0 < sum(passes) < 120
    passes.clear()
    rig.alone(spec, rig.engine(speculation=Speculation(as_draft(twin, 200), machine)))
    assert not passes


@pytest.mark.parametrize(
    ("tokens", "start"),
    [
        ([1, 2, 3, 4], []),
        ([1, 2, 3, 9, 8, 3, 7, 1, 2, 3], [9, 8]),
        ([1, 2, 5, 6, 1, 2, 7, 8, 1, 2], [7, 8]),
        ([4, 5, 4, 5, 4, 5, 4], [5, 4, 5, 4]),
        ([0xD800, 200_000, 7, 0xD800, 200_000], [7]),
    ],
    ids=["none", "the longest", "the latest", "a loop", "any id"],
)
def test_lookup_goes_on_as_the_best_match_did(tokens, start):
    assert Lookup(tokens).draft(len(start) or 4).tokens == start


def test_lookup_follows_a_growing_job_as_a_fresh_search_would():
    dice, tokens = random.Random(0), [0]
    lookup = Lookup(tokens)
    for _ in range(200):
        tokens += dice.choices(range(4), k=dice.randint(1, 3))
        fresh = Lookup(tokens)
        fresh.draft(1)
        lookup.draft(1)
        length, after = lookup._length, lookup._next
        assert length == fresh._length
        assert tokens[after - length : after] == tokens[len(tokens) - length :]


@pytest.mark.parametrize(
    ("cost", "fewest", "most"),
    [(lambda rows: rows, 0, 0), (lambda rows: max(1, rows / 3), 2, 2), (lambda rows: 1, 7, 16)],
    ids=["no row is free", "three are", "all are"],
)
def test_the_rows_that_are_spent_follow_the_measured_costs(cost, fewest, most):
    costs, dice, counts = LearnedCosts(), random.Random(0), []
    for step in range(600):
        chance = dice.choice([0.1, 0.7, 0.95])
        (count,) = costs.worthwhile([[chance**n for n in range(1, 17)]], 1, 64)
        load = (1 + step // 100) * dice.uniform(0.95, 1.05) * (20 if step % 97 == 5 else 1)
        costs.record(1, 1 + count, load * cost(1 + count))
        counts += [count] * (chance == 0.7)
    assert fewest <= sorted(counts[-50:])[25] <= most


def test_a_full_batch_gets_only_the_drafts_that_are_nearly_sure():
    drafts = [[0.5, 0.3]] * 14 + [[0.98, 0.96, 0.94, 0.92], [1.0] * 3]
    assert LearnedCosts().worthwhile(drafts, 16, 64) == [0] * 14 + [4, 3]
    assert LearnedCosts().worthwhile(drafts[:1], 1, 64) == [2]


def test_on_a_gpu_long_shots_go_into_free_rows_if_together_they_repay_the_wait():
    costs, long_shot = MeasuredCosts(GPU), [[0.3, 0.1, 0.06]]
    assert costs.worthwhile(long_shot, 1, 64) == [3]
    assert costs.worthwhile([[1.0]], 30, 64) == [0]
    assert MeasuredCosts({1: 0.001, 128: 0.001}).worthwhile(long_shot, 1, 64) == [0]
    assert MeasuredCosts({1: 0.007, 2: 0.009, 4: 0.013}).worthwhile([[0.9, 0.2]], 1, 2) == [1]


@pytest.mark.parametrize(
    ("specs", "drafts"),
    [([LOOP], True), ([JobSpec([5], 12, frequency_penalty=99.0)], False), ([LOOP] * 65, False)],
    ids=["a loop", "nothing to look up", "a full batch"],
)
def test_steps_stop_overlapping_only_for_drafts(rig, monkeypatch, specs, drafts):
    events, forward, read = [], rig.model.forward, PendingTokens.results
    monkeypatch.setattr(rig.model, "forward", lambda batch: events.append("run") or forward(batch))
    monkeypatch.setattr(PendingTokens, "results", lambda self: events.append("read") or read(self))
    engine = rig.engine(8192, 1024, overlap=True, speculation=Speculation(step_seconds=GPU))
    steps = len(rig.together(specs, engine)[0])
    overlapped = ["run", *["run", "read"] * (steps - 1), "read"]
    assert (events != overlapped, events.count("run") < steps / 3) == (drafts, drafts)
