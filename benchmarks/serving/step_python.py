"""What a step's Python costs in the engine, the layout and the writer, with the rest stubbed."""

import gc
import itertools
import json
import random
import statistics
import string
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from benchmarks.releases import LAST_RELEASE, extract
from benchmarks.serving.stage import report
from tokenspool.tasks.jobs.leases import Claim, Leases
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.models.model import Offer
from tokenspool.web.submit.schemas.probe import as_lark
from tokenspool.workers.engine.batch import StepBatch
from tokenspool.workers.engine.engine import Engine
from tokenspool.workers.engine.generation import Generation
from tokenspool.workers.engine.kernels.cuda.layout import Tiling, lay_out
from tokenspool.workers.engine.kernels.interface import KvShape
from tokenspool.workers.engine.kernels.sampling import SamplingParams
from tokenspool.workers.engine.sampling import edits
from tokenspool.workers.engine.sampling.grammar import Grammar
from tokenspool.workers.engine.text import Vocabulary
from tokenspool.workers.serving.attempt import Attempt
from tokenspool.workers.serving.service import calm_garbage_collector
from tokenspool.workers.serving.writer import TokenWriter

JOBS, VOCABULARY_SIZE, PROMPT_TOKENS, STEPS = 256, 150_000, 500, 400
STEP_SECONDS = 0.025
WARM_UP_STEPS = 20
WORDS_IN_USE = 5000
TILING = Tiling(32, 16, 64, 512)  # Qwen3-8B's
NOTE = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
KINDS: dict[str, dict[str, Any]] = {
    "plain": {},
    "with a repetition penalty": {"repetition_penalty": 1.1},
    "with schemas": {"grammar": f"start: {as_lark(NOTE)}"},
}
ROUNDS = 3
# The last release has this program too, but there it leaves the layout out.
IN_LAST_RELEASE = """
import sys
from benchmarks.serving import step_python as program
from tokenspool.workers.engine.kernels.cuda.layout import lay_out
forward, program.Mock = program.Device.forward, lambda: lambda over: None
program.Device.forward = lambda self, batch: lay_out(batch, 1) and forward(self, batch)
tokenizer = program._tokenizer()
vocabulary = program.Vocabulary(tokenizer)
vocabulary.for_grammars()
program.calm_garbage_collector()
kinds = [fields for fields, _ in program.KINDS.values()]
print([sum(program._measure(tokenizer, vocabulary, each, int(sys.argv[1]))) for each in kinds])
"""


class OnDevice:
    """Stands for any tensor on the device. All work on it is free, and gives it back."""

    device = torch.device("cpu")

    def __init__(self, rows: int = 0):
        self.shape = rows, VOCABULARY_SIZE

    @classmethod
    def __torch_function__(cls, *call: Any) -> "OnDevice":
        return cls()

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        return self._same

    def unbind(self, dimension: int = 0) -> list["OnDevice"]:
        return [self] * (3 if dimension else 2)

    def _same(self, *arguments: Any, **options: Any) -> "OnDevice":
        return self

    __getitem__ = __setitem__ = __add__ = __sub__ = __mul__ = __truediv__ = __lt__ = _same


class Device:
    """A model and its kernels. A job gets the word that its seed picks."""

    name = "stub"

    def __init__(self, words: list[int]):
        self.kernels, self.kv_shapes = self, [KvShape(1, 1, 1)]
        self.seconds = 0.0  # of the engine's thread, which a real device would not take
        self._words = words

    def allocate(self, pages: int, window_pages: int | None = None) -> None:
        pass

    def forward(self, batch: StepBatch) -> OnDevice:
        lay_out(batch, 0, TILING, len(batch.columns.slots))
        return OnDevice(len(batch.logit_rows))

    def sample_async(self, logits: OnDevice, params: Sequence[SamplingParams]) -> Tensor:
        started = time.thread_time()
        tokens = [self._words[hash((each.seed, each.index)) % len(self._words)] for each in params]
        self.seconds += time.thread_time() - started
        return torch.from_numpy(np.array(tokens))


class StubRedis:
    """Answers each append as the store would, for jobs that all have a reader."""

    def run(self, script: str, *arguments: Any) -> Any:
        lengths, at = [], 0
        while at < len(arguments):
            lengths.append(arguments[at + 4])
            at += 7 if arguments[at] else 12
        return lengths, range(len(lengths))


def step_python(folder: Path, scale: float) -> None:
    tokenizer = _tokenizer()
    vocabulary = Vocabulary(tokenizer)
    vocabulary.for_grammars()
    calm_garbage_collector()
    pauses: list[float] = []
    release, steps, before, now = extract(LAST_RELEASE, folder), int(STEPS * scale) + 1, [], []
    for _ in range(ROUNDS):
        command = [sys.executable, "-c", IN_LAST_RELEASE, str(steps)]
        printed = subprocess.check_output(command, cwd=release, text=True)
        before.append(json.loads(printed))
        with _collections_timed(pauses):
            now.append(
                [sum(_measure(tokenizer, vocabulary, each, steps)) for each in KINDS.values()]
            )
    for kind, old, new in zip(KINDS, np.median(before, 0), np.median(now, 0), strict=True):
        what = f"Python for a step of {JOBS} jobs, {kind}, last release and now"
        report(what, f"{old:.2f} ms, {new:.2f} ms: {old / new:.1f}x", "2x" * (kind == "plain"))
    report("The longest garbage collection", f"{max(pauses) * 1000:.0f} ms", "50 ms")


def _measure(
    tokenizer: Tokenizer, vocabulary: Vocabulary, fields: dict[str, Any], steps: int
) -> list[float]:
    """Return a step's mean CPU milliseconds in the engine, the writer, and Python around masks."""
    dice = random.Random(0)
    words = dice.sample(range(256, VOCABULARY_SIZE), WORDS_IN_USE)
    # By Zipf's law, as in prose.
    weights = list(itertools.accumulate(1 / rank for rank in range(1, WORDS_IN_USE + 1)))
    device: Any = Device(dice.choices(words, cum_weights=weights, k=100_000))
    redis: Any = StubRedis()
    engine = Engine(device, JOBS * (PROMPT_TOKENS + steps + 100), JOBS * 1000)
    writer = TokenWriter(Mock(), Leases(redis, "queue", Offer(1), "worker"), lambda over: None)
    logged = tokenizer.encode('{"text": "').ids if "grammar" in fields else []
    for n in range(JOBS):
        prompt = dice.choices(words, cum_weights=weights, k=PROMPT_TOKENS)
        spec = JobSpec(prompt, 10**6, temperature=0.7, seed=n, **fields)
        attempt = Attempt(Claim(f"job_{n:040}", f"{n:024}", 1, 1, 0, 0, ""), bytes)
        generation = Generation(attempt, spec, vocabulary, [VOCABULARY_SIZE], logged)
        engine.add(generation)

    costs, around_masks = [], [0.0]
    with _stubs(around_masks):
        for step in range(WARM_UP_STEPS + steps):
            device.seconds, began = 0.0, time.thread_time()
            results = engine.step()
            stepped = time.thread_time()
            writer.deliver(results)
            writer.write(step * STEP_SECONDS)  # At a GPU's pace.
            written = time.thread_time()
            costs.append((stepped - began - device.seconds, written - stepped, around_masks[0]))
            around_masks[0] = 0.0
            assert len(results) == JOBS or not step, "the jobs are not in step"
    gc.collect()  # A full one may not have come by itself.
    return [1000 * statistics.mean(each) for each in zip(*costs[WARM_UP_STEPS:], strict=True)]


@contextmanager
def _stubs(around_masks: list[float]) -> Iterator[None]:
    """Stub uploads, and time the masks' thread."""
    compute = Grammar._compute_masks

    def timed(grammars: list[Grammar]) -> None:
        started = time.thread_time()
        compute(grammars)  # llguidance's own work is on its pool's threads.
        around_masks[0] += time.thread_time() - started

    pinned = torch.empty(2**24, dtype=torch.uint8)

    def staging(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        return pinned.view(dtype)[:size]  # torch keeps its pinned memory between steps.

    grammar = Grammar.__module__
    with ExitStack() as stack:
        for each in (
            patch.object(edits, "upload", lambda host, device: OnDevice()),
            patch.object(edits, "staging", staging),
            patch.object(Grammar, "_compute_masks", timed),
            patch(f"{grammar}.MAX_FRESH_MASK_WAIT", 3600),  # A real pass outlasts masks.
            # A loaded machine would make masks seem slow, and have them made one by one.
            patch(f"{grammar}.LATE_SECONDS", 3600),
            patch(f"{grammar}.MAX_QUICK_MASK_SECONDS", 3600),
        ):
            stack.enter_context(each)
        yield


@contextmanager
def _collections_timed(pauses: list[float]) -> Iterator[None]:
    def note(phase: str, info: dict[str, int]) -> None:
        pauses.append(time.thread_time() - (pauses.pop() if phase == "stop" else 0))

    gc.callbacks.append(note)
    try:
        yield
    finally:
        gc.callbacks.remove(note)


def _tokenizer() -> Tokenizer:
    """Make a byte-level tokenizer whose other tokens are made-up words."""
    dice, names = random.Random(0), dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()))
    while len(names) < VOCABULARY_SIZE:
        names["Ġ" + "".join(dice.choices(string.ascii_lowercase, k=dice.randint(2, 8)))] = None
    tokenizer = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
