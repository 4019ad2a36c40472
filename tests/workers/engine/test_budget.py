"""A budget for reasoning, from a request to the tokens of each kind of engine."""

import asyncio
from dataclasses import replace

import pytest

from scripts.round_trip import read_back
from tests.scripted_worker import TOKENIZER, VOCABULARY, WORD_IDS, scripted_model
from tests.tiny_models import EOS_ID
from tests.web.chat.turn.families import TEMPLATES
from tests.workers.engine.rig import tokens_of
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.web.dialects.anthropic.request import MessagesRequest
from tokenspool.web.http.services.models import ServedModel
from tokenspool.web.submit.specs import make_spec
from tokenspool.workers.engine.drafts.costs import StepCosts
from tokenspool.workers.engine.drafts.speculator import Speculation
from tokenspool.workers.engine.results import Logprobs
from tokenspool.workers.outside.job import AttachedJob

MODEL = ServedModel("queue", scripted_model(template=TEMPLATES["qwen-xml"]), 1000)
CLOSING = MODEL.encode("</think>", add_special_tokens=False)
TRUTH = {"format": {"type": "json_schema", "schema": {"const": True}}}


def planned(budget, **more):
    thinking = {"type": "enabled", "budget_tokens": budget}
    body = {"messages": [{"role": "user", "content": "a"}], "thinking": thinking, **more}
    asked = MessagesRequest.read({"max_tokens": 20, "temperature": 0} | body)
    turn = asked.plan(MODEL, "")
    return make_spec(MODEL, turn.prompt, asked, **turn.spec_fields), turn.reading


class Rambler:
    """An outside engine that repeats some tokens for ever, where it may."""

    follows_grammars = False

    def __init__(self, liked=WORD_IDS[:1]):
        self._liked = liked

    async def generate(self, request, reader):
        place = len(request.generated)
        while reader.take(self._liked[place % len(self._liked)], Logprobs(-1.0, [])):
            place += 1

    async def draw(self, request, banned, reader):
        reader.take(int(banned.argmin()), Logprobs(-9.0, []))


def on_outside_engine(spec, engine, logged=()):
    job = AttachedJob(0, spec, VOCABULARY, [EOS_ID], list(logged))
    asyncio.run(job.run(engine, lambda _: None, confirm=lambda: asyncio.sleep(0)))
    return job.tokens


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("budget", [0, 4])
def test_the_engine_closes_reasoning_at_its_budget_also_after_a_takeover(rig, budget, overlap):
    spec = replace(planned(budget)[0], ignore_eos=True)
    free = replace(spec, reasoning_budget=None)
    tokens, unbounded = map(tokens_of, rig.together([spec, free], rig.engine(overlap=overlap)))
    closed = unbounded[:budget] + CLOSING
    rest = JobSpec(spec.prompt + closed, 20 - len(closed), ignore_eos=True)
    assert tokens == closed + tokens_of(rig.alone(rest))
    for cut in (2, budget, budget + 1, len(closed)):
        assert tokens[:cut] + tokens_of(rig.alone(spec, logged=tokens[:cut])) == tokens


@pytest.mark.parametrize("config", [None, TRUTH])
def test_a_draft_does_not_carry_reasoning_past_its_budget(rig, config, monkeypatch):
    monkeypatch.setattr(StepCosts, "worthwhile", lambda _, drafts, *__: list(map(len, drafts)))
    spec, _ = planned(9, output_config=config, max_tokens=40, logit_bias={str(WORD_IDS[0]): 100})
    engine = rig.engine(speculation=Speculation())
    tokens = tokens_of(rig.alone(spec, engine))
    assert tokens[: 9 + len(CLOSING)] == WORD_IDS[:1] * 9 + CLOSING
    assert tokens == tokens_of(rig.alone(spec))
    assert engine.speculator.accepted


def test_a_schema_binds_the_answer_that_follows_the_budget(rig):
    spec, reading = planned(3, output_config=TRUTH, max_tokens=40)
    for tokens in (tokens_of(rig.alone(spec)), on_outside_engine(spec, Rambler())):
        found = read_back(MODEL, reading, tokens)
        assert found["reasoning"]
        assert found["text"] == "true"


@pytest.mark.parametrize("logprobs", [None, 0])
def test_an_outside_engine_s_reasoning_is_closed_too_also_after_a_takeover(logprobs):
    spec, word = replace(planned(4)[0], logprobs=logprobs), WORD_IDS[:1]
    tokens = (word * 4 + CLOSING + word * 20)[:20]
    for cut in range(len(tokens)):
        assert on_outside_engine(spec, Rambler(), tokens[:cut]) == tokens


def test_a_tag_that_the_model_has_begun_or_written_is_not_written_again():
    own = [WORD_IDS[0], *CLOSING, *WORD_IDS[:1] * 20]
    for budget in range(1, 12):
        assert on_outside_engine(planned(budget)[0], Rambler(own)) == own[:20]


def test_under_a_grammar_a_character_is_finished_before_the_tag():
    spec, reading = planned(2, output_config=TRUTH, max_tokens=40)
    tokens = on_outside_engine(spec, Rambler(TOKENIZER.encode("😀").ids[1:]))
    assert read_back(MODEL, reading, tokens)["reasoning"] == "😀"


def test_a_budget_that_cannot_be_reached_asks_nothing_of_a_worker():
    assert (planned(20)[0].needs, planned(19)[0].needs) == ([], ["markup", "reasoning_budget"])
