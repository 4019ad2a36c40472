"""Checking that a seeded job's text does not change when its worker is killed."""

import os
import signal
import time
from typing import NamedTuple

from benchmarks.gpu.checkpoints import FIRST_WORD
from benchmarks.gpu.load import MAX_SECONDS, RaceError
from benchmarks.gpu.servers import Running
from tokenspool.client.data import Token

PROMPT = range(FIRST_WORD, FIRST_WORD + 200)
TOKENS_BEFORE_KILL = 50


class Output(NamedTuple):
    tokens: list[int]
    longest_pause: float


def check_takeover(running: Running, length: int) -> str:
    """Say what a takeover took, or raise if it changed the text.

    Random weights leave thousands of tokens nearly as likely as the one drawn, so a difference in
    the logits' last bits soon shows.
    """
    undisturbed = _generate(running, length, kill=False)
    disturbed = _generate(running, length, kill=True)
    pairs = enumerate(zip(undisturbed.tokens, disturbed.tokens, strict=True), 1)
    if differing := next((number for number, (a, b) in pairs if a != b), None):
        raise RaceError(f"after kill -9, the text differs from token {differing} of {length:,}")
    return f"the same {length:,} tokens after kill -9; it paused {disturbed.longest_pause:.2f} s"


def _generate(running: Running, length: int, kill: bool) -> Output:
    api, pids = running.api, {each["id"]: each["pid"] for each in running.workers()}
    job = api.submit(
        list(PROMPT), max_tokens=length, ignore_eos=True, temperature=1, seed=7, timeout=MAX_SECONDS
    )
    tokens: list[int] = []
    pause, last = 0.0, None
    for event in api.stream(job.id):
        if isinstance(event, Token):
            now = time.perf_counter()
            pause, last = max(pause, now - (last or now)), now
            tokens.append(event.token_id)
            if kill and len(tokens) == TOKENS_BEFORE_KILL:
                os.kill(pids[api.get(job.id).worker], signal.SIGKILL)
    if (attempts := api.get(job.id).attempts) != 1 + kill:
        raise RaceError(f"the job had {attempts} attempts, not {1 + kill}, so it shows nothing")
    return Output(tokens, pause)
