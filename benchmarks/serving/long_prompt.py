"""How long short prompts wait behind a long one, on a real model."""

import random
import time

from benchmarks.rig import Rig
from benchmarks.serving.stage import Stage, report

MODEL, NAME = "HuggingFaceTB/SmolLM2-135M-Instruct", "real"
LONG_TOKENS, SHORT_TOKENS = 6000, 30
PAUSE_SECONDS = 1.5


def long_prompt(rig: Rig, scale: float) -> None:
    """Send a short prompt now and then, for as long as the long one is computed."""
    stage, dice = Stage(rig), random.Random(0)
    stage.worker("--model", MODEL, "--name", NAME, "--device", "cpu", program=None)

    def body(tokens: int) -> dict[str, object]:
        return {"model": NAME, "prompt": dice.choices(range(100, 9000), k=tokens), "max_tokens": 1}

    def first_token() -> float:
        began = time.monotonic()
        assert stage.call("POST", "/v1/completions", body(SHORT_TOKENS))["choices"]
        return time.monotonic() - began

    first_token()
    tokens, began, waits = int(LONG_TOKENS * scale), time.monotonic(), []
    job = stage.call("POST", "/v1/jobs", body(tokens))["id"]
    while not stage.call("GET", f"/v1/jobs/{job}?wait={PAUSE_SECONDS}")["finished_at"]:
        waits.append(first_token())
    figure = f"{max(waits, default=0):.2f} s at most, of {len(waits)}"
    report(f"A short prompt's first token behind {tokens:,} tokens", figure, "2 s")
    report("The long prompt's, meanwhile", f"{time.monotonic() - began:.0f} s")
