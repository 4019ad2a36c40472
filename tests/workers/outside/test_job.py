"""A grammar on an engine that knows none, and that writes one text as far as it may."""

import asyncio
import threading

import numpy as np
import pytest

from tests.scripted_worker import TOKENIZER, VOCABULARY
from tests.tiny_models import EOS_ID
from tests.web.submit.schemas.walks import grammar_of
from tokenspool.tasks.grammars.notes import GrammarNotes
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.engine.sampling.grammar import Grammar, GrammarError
from tokenspool.workers.outside import job as module

PAIR = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2}


class Engine:
    follows_grammars = False

    def __init__(self, liked):
        self._liked = [*map(TOKENIZER.token_to_id, liked.replace(" ", "Ġ")), EOS_ID]
        self.draws = 0

    async def generate(self, request, reader):
        all(reader.take(token, None) for token in self._liked[len(request.generated) :])

    async def draw(self, request, banned, reader):
        self.draws += 1
        liked = self._liked[len(request.generated)]
        reader.take(int(np.flatnonzero(~banned)[0]) if banned[liked] else liked, None)


def run(grammar, engine):
    job = module.AttachedJob(0, JobSpec([5], 60, grammar=grammar), VOCABULARY, [EOS_ID], [])
    outputs = []
    asyncio.run(job.run(engine, outputs.append, confirm=lambda: asyncio.sleep(0)))
    assert outputs[-1].finish_reason == "stop"
    return "".join(each.text for each in outputs)


def test_a_strict_answer_is_checked_before_it_ends():
    grammar = grammar_of(PAIR | {"uniqueItems": True}, strict=True)
    assert run(grammar, Engine("[2, 1]")) == "[2, 1]"
    with pytest.raises(GrammarError, match="breaks its strict schema"):
        run(grammar, Engine("[2, 2]"))


def test_a_number_ends():
    text = run(grammar_of({"type": "number", "maximum": 1}), Engine("0." + "3" * 50))
    assert text == "0." + "3" * 24


@pytest.mark.parametrize("is_wide", [True, False])
def test_a_wide_or_slow_grammar_works_off_the_loop(monkeypatch, is_wide):
    threads, compute, engine = set(), Grammar._compute_mask, Engine("[2, 1]")
    monkeypatch.setattr(
        Grammar, "_compute_mask", lambda self: threads.add(threading.get_ident()) or compute(self)
    )
    monkeypatch.setattr(module, "MAX_CHECK_SECONDS", 3600 if is_wide else -1)
    assert run(GrammarNotes(is_wide=is_wide).attach(grammar_of(PAIR)), engine) == "[2, 1]"
    assert engine.draws >= 2
    assert threading.get_ident() not in threads
