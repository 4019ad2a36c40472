"""Checking at load that our forward pass gives what transformers' own gives, a layer at a time.

Rounding grows from layer to layer, until at the logits it looks like a fault. So each of our layers
is given the reference's input, and answers only for its own output. The check packs sequences,
splits them over steps and scatters their pages. The last step has one token of each, so it replays
a graph where the kernels have them.
"""

import random
from typing import Any

import torch
from torch import Tensor

from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.kernels.interface import Kernels, SamplesAsync, Tap
from tokenspool.workers.engine.kernels.plain import PlainKernels
from tokenspool.workers.engine.kernels.sampling import SamplingParams
from tokenspool.workers.engine.loading.reference import Reference, changes, sizes
from tokenspool.workers.engine.models.interface import Model
from tokenspool.workers.engine.pages import pages_for
from tokenspool.workers.engine.quantization.weight import QuantizedWeight

# They are short, since the reference is slow on a CPU without bfloat16. One still crosses a page.
LENGTHS = (18, 12)
# A third is long enough for a prompt's own tiles, and for several blocks of keys.
GPU_LENGTHS = (*LENGTHS, 140)
STEPS = (slice(0, -4), slice(-4, -1), slice(-1, None))
# Of a step's tokens, these last ones of each sequence are compared. They attend to all the others.
COMPARED = 4
# Sliding windows are narrowed to this, or no sequence would be long enough to show them.
WINDOW = 4
# A layer's tolerance is a share of what it adds to the state: this many times the noise that the
# reference found in it, and at least the type's own.
NOISE_ROOM = 1.75
MIN_TOLERANCE = {torch.float32: 1e-3, torch.float16: 2e-3, torch.bfloat16: 0.01}
# A layer that needs more shows too little of a fault. At least a quarter of them must need less.
MAX_TOLERANCE = 0.2
# The typical row must be within its tolerance. Fewer rows vary more, so one layer or one step fails
# only at this many tolerances, and a single row of the embedding or the head at this many.
PART_ROOM, ROW_ROOM = 2, 6


class SelfCheck:
    def __init__(self, source: Any, kernels: Kernels):
        """Run the reference now, since building our model takes the source apart."""
        table = source.get_input_embeddings().weight
        vocabulary = table.outputs if isinstance(table, QuantizedWeight) else len(table)
        rng = random.Random(0)
        lengths = GPU_LENGTHS if isinstance(kernels, SamplesAsync) else LENGTHS
        self._tokens = [[rng.randrange(vocabulary) for _ in range(size)] for size in lengths]
        rounds_inputs = not isinstance(kernels, PlainKernels)
        self._reference = reference = Reference(source, self._tokens, WINDOW, rounds_inputs)
        self._tolerances = (NOISE_ROOM * reference.noise()).clamp(min=MIN_TOLERANCE[kernels.dtype])
        self.vocabulary_size: int = min(vocabulary, reference.logits.shape[2])

    def mismatch(self, model: Model) -> str | None:
        """Say how the model's states, logits or samples differ from the reference's, if they do."""
        is_float16 = model.kernels.dtype == torch.float16
        if is_float16 and not self._reference.logits.isfinite().all():
            return "its values overflow float16, in transformers too; use --dtype float32"
        return self._judge(self._run(model)) or self._sample_mismatch(model.kernels)

    def _run(self, model: Model) -> list[Tensor]:
        """Return each step's errors as [states and then the logits, rows], 1 being the limit."""
        reference, rows = self._reference, sum(map(len, self._tokens))
        taps = [
            Tap(*torch.zeros(2, rows, *state.shape[2:]).to(device, model.kernels.activation_dtype))
            for state, device in zip(reference.states, reference.devices, strict=True)
        ]
        counts = [pages_for(len(tokens)) for tokens in self._tokens]
        with model.tapped(taps, WINDOW):
            model.allocate(sum(counts))
            return [self._step(model, taps, _batch(self._tokens, counts, step)) for step in STEPS]

    def _step(self, model: Model, taps: list[Tap], batch: StepBatch) -> Tensor:
        compared = batch.logit_rows
        sequences = [n for n, span in enumerate(batch.spans) for _ in range(span.rows)]
        places = torch.tensor(sequences), batch.positions
        states = [state[places].float() for state in self._reference.states]
        logits = self._reference.logits[places[0][compared], places[1][compared]].float()
        for tap, state in zip(taps, states, strict=True):
            tap.given[: len(state)] = state
            tap.made.fill_(torch.nan)
        our_logits = model.forward(batch).cpu()

        ours = [*(tap.made.cpu()[compared] for tap in taps), our_logits]
        theirs = [*(state[compared] for state in states), logits]
        errors = torch.stack([sizes(a - b) for a, b in zip(ours, theirs, strict=True)])
        errors /= (self._tolerances[:, None] * torch.stack(changes(theirs))).clamp(min=1e-30)
        return self._reference.without_ties(errors, *(each[compared] for each in places))

    def _judge(self, steps: list[Tensor]) -> str | None:
        """Tell a fault from rounding.

        Rounding can give a token another expert, or make it an attention sink, so a few of the
        layers' rows may be off. A fault shows in half of a layer's rows, or in one sequence's
        part of a step, which is a third of it or more.
        """
        errors = torch.cat(steps, dim=1)
        if not errors.isfinite().all():
            return "some of its values are missing, or are no numbers"
        layers = [f"layer {n}" for n in range(len(errors) - 2)]
        for part, rows in zip(["embedding", *layers, "head"][-len(errors) :], errors, strict=True):
            is_half_off = (rows > PART_ROOM).float().mean() >= 1 / 2
            if is_half_off or (part not in layers and rows.max() > ROW_ROOM):
                worst = f"{rows.max():.1f} times the tolerance"
                return f"its {part} differs from transformers' by up to {worst}"
        # Where a model has no list of layers, its logits must answer for all of them.
        inner = slice(1, -1) if layers else slice(None)
        is_evidence = self._tolerances[inner] <= MAX_TOLERANCE
        if 4 * is_evidence.sum() < len(is_evidence):
            return "rounding alone moves most of its layers too far to check; use --dtype float32"
        cells = [step[inner][is_evidence].flatten() for step in steps]
        if (usual := torch.cat(cells).median()) > 1:
            return f"its layers differ from transformers' by {usual:.1f} times the tolerance"
        if any((each > PART_ROOM).float().mean() > 1 / 4 for each in cells):
            return "its layers differ from transformers' in one kind of step"
        return None

    def _sample_mismatch(self, kernels: Kernels) -> str | None:
        """Compare sampling with the plain kernels'.

        A few tokens have all the weight, so that rounding cannot tip a pick.
        """
        ways = [(0.0, 1.0), (1.0, 1.0), (1.5, 0.5), (1.0, 0.9, 0.3), (9.0, 1.0, 0.0, 2)]
        params = [SamplingParams(*way, index=row) for row, way in enumerate(ways)]
        logits = torch.full((len(params), self._reference.logits.shape[2]), -torch.inf)
        likely = logits[:, :: max(1, logits.shape[1] // 12)]
        likely.normal_(generator=torch.Generator().manual_seed(0))
        expected = PlainKernels(logits.device, logits.dtype).sample(logits, params)
        sampled = kernels.sample(logits.to(kernels.device), params)
        return None if sampled == expected else f"it samples the tokens {sampled}, not {expected}"


def _batch(sequences: list[list[int]], counts: list[int], step: slice) -> StepBatch:
    """Take a step's part of each sequence. `counts` are their numbers of pages."""
    # Each sequence's pages descend, with those of the others between them.
    turns = sorted((turn, n) for n, count in enumerate(counts) for turn in range(count))
    chunks = []
    for n, tokens in enumerate(sequences):
        rising = [page for page, (_, owner) in enumerate(turns) if owner == n]
        falling = [len(turns) - 1 - page for page in rising]
        positions = range(len(tokens))[step]
        scored = positions[-COMPARED:-1]
        chunks.append(Chunk(tokens[step], positions[0], falling, True, scored, rising))
    return StepBatch(chunks)
