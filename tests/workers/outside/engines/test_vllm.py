"""What no real vLLM here can show, on a mock that answers as the source of 0.36 does."""

import asyncio

import numpy as np
import pytest

from tests.scripted_worker import VOCABULARY
from tokenspool.errors import StartError
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.outside import health
from tokenspool.workers.outside.engines import vllm_penalties
from tokenspool.workers.outside.engines.vllm import Vllm
from tokenspool.workers.outside.errors import EngineError, RefusedError
from tokenspool.workers.outside.job import AttachedJob


class Cards:
    """vLLM names a model by its path, unless it is given a name."""

    model = "/models/a"

    async def json(self, path):
        return {"data": [{"id": self.model, "root": self.model, "max_model_len": 100}]}


def test_a_vllm_that_comes_back_with_another_model_ends_the_worker(monkeypatch):
    monkeypatch.setattr(health, "CHECK_EVERY", 0.001)
    engine = Vllm(cards := Cards(), "", None)
    watched = health.Health(engine, asyncio.run(engine.status()), 4, 60)
    cards.model = "/models/b"

    def set_capacity(capacity):
        assert watched.is_ready, "It waits for the first model to come back."

    with pytest.raises(StartError, match=r"now serves .*/models/b"):
        asyncio.run(watched.watch(set_capacity))


class Completions:
    """Its model has the same logits at every position. `mangle` edits each choice."""

    def __init__(self, logits, mangle=lambda choice: None):
        self._logits, self._mangle = np.array(logits, float), mangle
        self.scores = self._logits - np.logaddexp.reduce(self._logits)

    async def json(self, path, body):
        [choice] = self._choices(body)
        if (count := body.get("prompt_logprobs")) is not None:
            best = np.argsort(-self.scores)[:count]
            rows = [
                {str(each): {"logprob": self.scores[each]} for each in (token, *best)}
                for token in body["prompt"][1:]
            ]
            choice["prompt_logprobs"] = [None, *rows]
        self._mangle(choice)
        return {"choices": [choice]}

    async def stream(self, path, body, on_event):
        assert not body.get("prompt_logprobs")
        for choice in self._choices(body):
            self._mangle(choice)
            if not on_event({"choices": [choice]}):
                return

    def _choices(self, body):
        assert len(body["logit_bias"]) <= vllm_penalties.MAX_LISTED_TOKENS
        dice, counts = np.random.default_rng(body["seed"]), np.zeros(len(self._logits))
        for left in reversed(range(body["max_tokens"])):
            logits = self._logits - body["frequency_penalty"] * counts
            logits -= body["presence_penalty"] * (counts > 0)
            for token, bias in body["logit_bias"].items():
                logits[token] += bias
            token = int(np.argmax(logits + body["temperature"] * dice.gumbel(size=len(logits))))
            counts[token] += 1
            # With return_token_ids, `echo` adds no rows to these.
            scores = {"token_logprobs": [self.scores[token]], "top_logprobs": [{}]}
            yield {
                "token_ids": [token],
                "logprobs": None if body["logprobs"] is None else scores,
                "finish_reason": None if left else "length",
            }


def run(server, spec, logged=()):
    job, outputs = AttachedJob(0, spec, VOCABULARY, [], list(logged)), []
    loop = asyncio.new_event_loop()
    try:
        engine = Vllm(server, "", None)
        loop.run_until_complete(job.run(engine, outputs.append, lambda: asyncio.sleep(0)))
    finally:
        loop.close()
    return outputs


SCORED = JobSpec([0, 1, 2, 3], 3, logprobs=1, prompt_logprobs=True)


def test_a_prompt_is_scored_though_echo_scores_only_new_tokens():
    server = Completions([0, 3, 1, 2])
    first, *rest = run(server, SCORED)
    best = [(1, server.scores[1])]
    assert first.prompt_logprobs == [(score, best) for score in server.scores[1:]]
    assert [each.logprobs.logprob for each in (first, *rest)] == [server.scores[1]] * 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"prompt_logprobs": None}, "0 of the prompt's 3"),
        ({"prompt_logprobs": [None, {"1": {"logprob": -1}}]}, "1 of the prompt's 3"),
        ({"prompt_logprobs": [None, None, None, {"3": {"logprob": -1}}]}, "1 of the prompt's 3"),
        ({"logprobs": None}, "0 log probabilities for 1"),
        ({"token_ids": [1, 1]}, "1 log probabilities for 2"),
    ],
)
def test_an_answer_with_too_few_rows_is_an_error(change, cause):
    with pytest.raises(EngineError, match=cause):
        run(Completions([0, 3, 1, 2], lambda choice: choice.update(change)), SCORED)


@pytest.fixture
def short_bias(monkeypatch):
    monkeypatch.setattr(vllm_penalties, "MAX_LISTED_TOKENS", 16)


def test_a_takeover_penalises_more_tokens_than_a_bias_holds(monkeypatch):
    server = Completions([*[0] * 20, *np.sqrt(np.arange(9, 15))])
    spec = JobSpec([0], 70, presence_penalty=0.41, frequency_penalty=0.23)
    logged = [*range(20), *range(24)]
    expected = run(server, spec, logged)
    monkeypatch.setattr(vllm_penalties, "MAX_LISTED_TOKENS", 16)
    assert run(server, spec, logged) == expected


def test_a_sampled_token_beyond_the_bias_has_its_penalised_chance(short_bias):
    logged, logits = [*range(16), *range(18)], np.array([-1] * 16 + [2, 2, 1])
    specs = (JobSpec([0], 35, temperature=1, seed=n, presence_penalty=1.5) for n in range(1500))
    drawn = [run(Completions(logits), spec, logged)[0].token for spec in specs]
    weights = np.exp(logits - 1.5 * (np.arange(19) < 18))
    assert np.bincount(drawn) / 1500 == pytest.approx(weights / weights.sum(), abs=0.03)


@pytest.mark.parametrize("penalty", [-1, 2])
def test_a_penalty_that_drawing_again_cannot_apply_is_an_error(short_bias, penalty):
    spec = JobSpec([0], 20, frequency_penalty=penalty)
    with pytest.raises(RefusedError, match="of 16 earlier tokens, and the job needs 17"):
        run(Completions([1] * 17 + [0]), spec, range(17))
