"""Output held to a grammar."""

import json
import math
import re
import threading
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from llguidance import LLMatcher

from tests.tiny_models import EOS_ID, TURN_ID, save_tiny_model, sentencepiece_tokenizer
from tests.web.submit.schemas.walks import grammar_of
from tests.workers.engine.rig import Rig, drain, finish, random_prompt, text_of, tokens_of
from tokenspool.tasks.grammars.notes import GrammarNotes
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.engine import engine as engine_module
from tokenspool.workers.engine.results import Failure
from tokenspool.workers.engine.sampling import grammar as grammar_module
from tokenspool.workers.engine.sampling.grammar import Grammar
from tokenspool.workers.engine.text import Vocabulary

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[a-z ]{3,9}[猫犬]$"},
        "age": {"type": "integer", "minimum": 1, "maximum": 120},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
PET = JobSpec(
    random_prompt(16),
    100,
    temperature=1.0,
    grammar=LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False}),
)
DIGITS = JobSpec(random_prompt(10), 12, grammar="start: /[0-9]{3,}/", logit_bias={EOS_ID: 100.0})


def assert_is_a_pet(outputs):
    pet = json.loads(text_of(outputs))
    assert pet.keys() == {"name", "age"}
    assert re.match(SCHEMA["properties"]["name"]["pattern"], pet["name"])
    assert 1 <= pet["age"] <= 120
    assert (outputs[-1].text[-1], outputs[-1].finish_reason) == ("}", "stop")


@pytest.fixture
def slow_job(rig):
    """A job whose masks are held back until the event is set."""
    release = threading.Event()
    job = rig.job("slow", PET)
    job.grammar.mask.result()
    compute = job.grammar._compute_mask
    job.grammar._compute_mask = lambda: release.wait() and compute()
    job.grammar.start_mask()
    yield job, release
    release.set()


def test_output_fits_its_schema_and_stops_with_its_last_token(rig):
    results = rig.together([replace(PET, seed=seed) for seed in range(6)])
    for outputs in results:
        assert_is_a_pet(outputs)
    assert len({text_of(outputs) for outputs in results}) > 1


@pytest.mark.parametrize("options", [{"ignore_eos": True}, {"min_tokens": 100}])
@pytest.mark.parametrize("eos_ids", [(EOS_ID,), ()])
def test_a_complete_grammar_stops_a_job_that_would_go_on(rig, options, eos_ids):
    assert_is_a_pet(rig.alone(replace(PET, **options), eos_ids=eos_ids))


@pytest.mark.parametrize("eos_ids", [(EOS_ID,), ()])
def test_a_grammar_of_no_text_stops_at_once(rig, eos_ids):
    spec = replace(PET, grammar='start: ""', min_tokens=5, ignore_eos=True)
    (only,) = rig.alone(spec, eos_ids=eos_ids)
    assert (text_of([only]), only.finish_reason) == ("", "stop")


@pytest.mark.parametrize(
    ("options", "digits", "reason"),
    [({}, 3, "stop"), ({"min_tokens": 7}, 7, "stop"), ({"ignore_eos": True}, 12, "length")],
)
def test_eos_comes_only_where_the_grammar_accepts(rig, options, digits, reason):
    outputs = rig.alone(replace(DIGITS, **options))
    assert re.fullmatch(f"[0-9]{{{digits}}}", text_of(outputs))
    assert outputs[-1].finish_reason == reason
    assert (outputs[-1].token == EOS_ID) == (reason == "stop")


def test_a_grammar_may_name_special_tokens_even_eos(rig):
    outputs = rig.alone(replace(PET, grammar='start: <|im_start|> "a" <|im_end|> "b"'))
    a, b = (rig.tokenizer.token_to_id(letter) for letter in "ab")
    assert tokens_of(outputs) == [TURN_ID, a, EOS_ID, b]


@pytest.mark.parametrize("size", [400, None])
def test_tokens_beyond_the_tokenizers_are_never_sampled(rig_of, monkeypatch, size):
    rig = rig_of("padded")
    monkeypatch.setattr(rig, "vocabulary", Vocabulary(rig.tokenizer, size))
    padding = range(rig.tokenizer.get_vocab_size(), rig.loaded.vocabulary_size)
    assert padding
    drawn_to = {"logit_bias": dict.fromkeys(padding, 100.0)}
    assert_is_a_pet(rig.alone(replace(PET, **drawn_to)))
    assert max(tokens_of(rig.alone(replace(DIGITS, **drawn_to)))) < padding.start


def test_a_sentencepiece_tokenizer_takes_a_grammar(tmp_path):
    rig = Rig(save_tiny_model(tmp_path, tokenizer=sentencepiece_tokenizer()))
    assert_is_a_pet(rig.alone(PET))
    assert text_of(rig.alone(replace(PET, grammar='start: " the cat"'))) == " the cat"


def test_a_takeover_at_any_token_gives_the_same_output(rig):
    whole = rig.alone(PET)
    tokens = tokens_of(whole)
    jobs = [rig.job(0, PET, tokens[:cut]) for cut in range(1, len(tokens))]
    for cut, job in enumerate(jobs, 1):
        assert finish(rig.engine(), [job]) == [whole[cut:]]


@pytest.mark.parametrize(
    ("grammar", "logged", "cause"),
    [
        ('start: ("a"', [], "Expected token"),
        ("start: <|unheard_of|>", [], "unknown special token"),
        ("start: /[0-9]+/", [70], "doesn't satisfy"),
    ],
)
def test_a_grammar_error_fails_its_job_alone(rig, grammar, logged, cause):
    jobs = [rig.job("bad", replace(PET, grammar=grammar), logged), rig.job(0, PET)]
    (failure,), good = finish(rig.engine(), jobs)
    assert isinstance(failure, Failure)
    assert re.match(f"the grammar failed: .*{cause}", failure.message)
    assert good == rig.alone(PET)


def test_masks_are_computed_off_the_engines_thread(rig, monkeypatch):
    threads, compute = set(), Grammar._compute_mask
    monkeypatch.setattr(
        Grammar, "_compute_mask", lambda self: threads.add(threading.get_ident()) or compute(self)
    )
    rig.alone(PET)
    assert threads
    assert threading.get_ident() not in threads


def test_a_slow_mask_holds_up_no_other_job(rig, slow_job):
    job, release = slow_job
    engine = rig.engine()
    engine.add(job)
    engine.add(rig.job("free", JobSpec(random_prompt(5), 10)))
    for _ in range(10):
        assert [each.key for each in engine.step()] == ["free"]
    engine.add(rig.job("other grammar", DIGITS))
    while not any(each.finish_reason for each in engine.step()):
        pass
    release.set()
    assert tokens_of(drain(engine)) == tokens_of(rig.alone(PET))


def test_with_only_slow_masks_left_a_step_waits_and_computes_nothing(rig, slow_job, monkeypatch):
    job, release = slow_job
    engine = rig.engine()
    engine.add(job)
    assert engine.step() == []
    with monkeypatch.context() as patch:
        patch.setattr(rig.model, "forward", None)
        assert engine.step() == []
        patch.setattr(engine_module, "MAX_MASK_WAIT", 60)
        threading.Timer(0.02, release.set).start()
        assert len(engine.step()) == 1
    drain(engine)


def test_a_job_that_waits_for_its_mask_can_be_preempted(rig, slow_job):
    job, release = slow_job
    engine = rig.engine(kv_tokens=64, step_tokens=5)
    engine.add(job)
    while job.sequence.uncomputed:
        engine.step()
    rival = rig.job("rival", JobSpec(random_prompt(60, 1), 1))
    rival.sequence.priority = -1
    engine.add(rival)
    while not engine.step():
        pass
    engine.step()
    # The mask arrives while the prompt is half computed again, and its page is full.
    assert (engine.scheduler.preemptions, job.sequence.computed) == (1, 5)
    release.set()
    job.grammar.mask.result()
    assert tokens_of(drain(engine)) == tokens_of(rig.alone(PET))


def test_a_job_that_waits_for_its_mask_can_be_removed(rig, slow_job):
    job, release = slow_job
    engine = rig.engine()
    engine.add(job)
    engine.step()
    engine.remove("slow")
    release.set()
    job.grammar.mask.result()
    assert drain(engine) == []


def test_a_key_s_jobs_with_one_grammar_compile_it_once(rig, monkeypatch):
    compiled = []
    monkeypatch.setattr(
        grammar_module, "LLMatcher", lambda *a, **k: compiled.append(a) or LLMatcher(*a, **k)
    )
    spec = replace(PET, grammar='start: /[a-c]{5}/ " once"')
    with ThreadPoolExecutor(8) as slots:
        jobs = list(slots.map(lambda n: rig.job(n, replace(spec, seed=n)), range(8)))
    texts = [text_of(outputs) for outputs in finish(rig.engine(), jobs)]
    assert len(compiled) == 1
    assert len(set(texts)) > 1
    assert all(re.fullmatch("[a-c]{5} once", text) for text in texts)
    rig.job("another's", replace(spec, cache_scope="bob"))
    assert len(compiled) == 2


def test_masks_made_together_equal_those_made_apart(rig, monkeypatch):
    specs = [replace(PET, seed=1), DIGITS, replace(PET, seed=2), JobSpec([5], 9)]
    monkeypatch.setattr(grammar_module, "MAX_QUICK_MASK_SECONDS", -1)
    apart = rig.together(specs)
    monkeypatch.setattr(grammar_module, "MAX_QUICK_MASK_SECONDS", math.inf)
    monkeypatch.setattr(grammar_module, "LATE_SECONDS", math.inf)
    assert rig.together(specs) == apart
    monkeypatch.setattr(grammar_module, "MAX_MASK_ROWS", 2)
    monkeypatch.setattr(grammar_module, "_mask_rows", {})
    assert rig.together(specs) == apart


def test_after_a_late_step_a_slow_grammars_masks_are_made_apart(rig, monkeypatch):
    monkeypatch.setattr(grammar_module, "MAX_QUICK_MASK_SECONDS", math.inf)
    slow, quick, other = grammars = [rig.job(n, PET).grammar for n in range(3)]

    def shared_by(started=grammars):
        futures.wait([each.mask for each in grammars])
        Grammar.start_masks(started)
        futures.wait([each.mask for each in grammars])
        return [each for each in grammars if each.mask is other.mask]

    monkeypatch.setattr(grammar_module, "LATE_SECONDS", -1)
    assert shared_by() == grammars
    monkeypatch.setattr(grammar_module, "LATE_SECONDS", math.inf)
    assert shared_by([quick, other]) == [other]
    monkeypatch.setattr(grammar_module, "MAX_QUICK_MASK_SECONDS", -1)
    shared_by([slow])
    assert shared_by() == [quick, other]


def tempted(rig, schema, text, strict=False, **fields):
    """Make a job whose model likes the characters of `text`, the first one best."""
    bias = {rig.tokenizer.token_to_id(each): 100.0 - 20 * n for n, each in enumerate(text)}
    return JobSpec([5], 80, grammar=grammar_of(schema, strict), logit_bias=bias, **fields)


@pytest.mark.parametrize("bounds", [{"minimum": 0.5, "maximum": 1}, {"minimum": 0}, {}])
def test_a_number_ends(rig, bounds):
    schema = {"type": "array", "items": {"type": "number", **bounds}, "minItems": 1}
    outputs = rig.alone(tempted(rig, schema, ".7]"))
    assert re.fullmatch(r"\[\d\.7{24}\]", text_of(outputs))


def test_a_string_may_hold_any_number_of_digits(rig):
    outputs = rig.alone(tempted(rig, {"type": "string", "pattern": "^[0-9a-f,]{40}$"}, "7"))
    assert json.loads(text_of(outputs)) == "7" * 40


PAIR = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2}
UNIQUE = PAIR | {"uniqueItems": True}


def test_an_answer_that_breaks_a_loosened_keyword_fails_only_if_strict(rig):
    loose, strict = rig.together([tempted(rig, UNIQUE, "1", each) for each in (False, True)])
    assert (text_of(loose), loose[-1].finish_reason) == ("[1, 1]", "stop")
    assert (text_of(strict[:-1]), strict[-2].finish_reason) == ("[1, 1]", None)
    assert re.match("the answer breaks its strict schema: .*unique", strict[-1].message)


def test_a_checked_answer_that_fits_ends_with_eos_also_after_a_takeover(rig):
    spec = tempted(rig, PAIR | {"contains": {"const": 1}}, "1", strict=True)
    *answer, end = rig.alone(spec)
    assert (text_of(answer), end.token, end.text, end.finish_reason) == (
        "[1, 1]",
        EOS_ID,
        "",
        "stop",
    )
    assert rig.alone(spec, logged=tokens_of(answer)) == [end]


def test_a_checked_number_goes_on_until_it_fits(rig):
    spec = tempted(rig, {"type": "integer", "not": {"const": 7}}, "_7", strict=True)
    spec.logit_bias[EOS_ID] = 100.0
    assert text_of(rig.alone(spec)) == "77"


@pytest.mark.parametrize("schema", [PAIR, PAIR | {"contains": {"const": 1}}], ids=["", "checked"])
@pytest.mark.parametrize("stop", [",", "]"])
def test_a_stop_string_that_cuts_an_answer_fails_it_only_if_strict(rig, schema, stop):
    specs = [tempted(rig, schema, "1", each, stop=[stop]) for each in (False, True)]
    loose, (*answer, failure) = rig.together(specs)
    assert (text_of(loose), loose[-1].finish_reason) == ("[1, 1]".partition(stop)[0], "stop")
    assert "a stop string cut the answer" in failure.message
    [taken_over] = rig.alone(specs[1], logged=tokens_of(answer))
    assert taken_over.message == failure.message


def test_a_wide_grammar_takes_its_tokens_off_the_engines_thread(rig):
    spec = replace(PET, grammar=GrammarNotes(is_wide=True).attach(grammar_of(SCHEMA)))
    *answer, end = rig.alone(spec)
    narrow = rig.alone(replace(PET, grammar=grammar_of(SCHEMA)))
    assert (tokens_of(answer), end.token, end.finish_reason) == (tokens_of(narrow), EOS_ID, "stop")
    assert rig.alone(spec, logged=tokens_of(answer[:4])) == [*answer[4:], end]


def test_the_grammars_view_of_the_tokens_is_built_once(rig):
    assert rig.vocabulary.for_grammars() is rig.vocabulary.for_grammars()
