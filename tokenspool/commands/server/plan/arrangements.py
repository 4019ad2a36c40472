"""How one device's memory divides among one, two or four copies of a model."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tokenspool.workers.engine.memory import budget
from tokenspool.workers.engine.memory.budget import MIB, KvCost

COPIES = (1, 2, 4)
DEFAULT_CONTEXT = 4096
# A worker that has loaded its model, less the weights: Python, torch, transformers and Celery.
CPU_PROCESS_BYTES = 470 * MIB
MAX_GPUS = 8


@dataclass(frozen=True)
class Footprint:
    dtype: str
    quantization: str
    value_bytes: int
    weights_bytes: int
    parameters: int  # that a token goes through
    kv: KvCost
    context_length: int
    hidden_size: int
    inner_size: int
    vocabulary_size: int
    scored_rows: int  # rows of logits that a step may have beyond one a slot
    # What a vision tower works in, given whether it is on a GPU, and the context.
    image_bytes: Callable[[bool, int], int] = lambda on_gpu, context: 0
    mutual_rows: int = 0  # of an image, by which a step may go beyond its budget

    def with_draft(self, draft: "Footprint") -> "Footprint":
        """Count in a draft model's weights and KV. Its passes reuse the memory of a step."""
        weights = self.weights_bytes + draft.weights_bytes
        return replace(self, weights_bytes=weights, kv=self.kv.with_draft(draft.kv))

    def step_tokens(self, slots: int, on_gpu: bool) -> int:
        return budget.default_step_tokens(self.parameters, slots, on_gpu) + self.mutual_rows

    def kv_bytes(self, kv_tokens: int, jobs: int, context: int, on_gpu: bool) -> int:
        """Return the size of a pool of `kv_tokens`, whose windowed layers serve `jobs` at once."""
        kv, step = self.kv.within(context), self.step_tokens(jobs, on_gpu)
        return kv.bytes(kv_tokens, kv.window_tokens(kv_tokens, jobs, step))


@dataclass(frozen=True)
class Demand:
    name: str
    revision: str | None
    dtype: str
    on_gpu: bool
    memory: int
    memory_fraction: float
    context: int
    draft_model: str | None = None
    quantize: str | None = None

    @property
    def budget(self) -> int:
        return int(self.memory * self.memory_fraction)


@dataclass(frozen=True)
class Arrangement:
    """The memory and jobs of some copies of a model on one device.

    Bytes and jobs are for all copies together; slots and KV tokens are for each. One that does not
    fit has the sizes that a single job in each copy would need.
    """

    copies: int
    jobs: int  # of the whole context, that the memory holds at once
    concurrency: int
    kv_tokens: int
    weights_bytes: int
    overhead_bytes: int
    activation_bytes: int
    kv_bytes: int

    @property
    def fits(self) -> bool:
        return self.jobs > 0

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.overhead_bytes + self.activation_bytes + self.kv_bytes


@dataclass(frozen=True)
class Plan:
    model: Footprint
    request: Demand
    options: list[Arrangement]

    @property
    def recommended(self) -> Arrangement | None:
        """One copy, if it fits: each further one takes memory from jobs and rereads weights."""
        return self.options[0] if self.options[0].fits else None

    @property
    def longest_context(self) -> int:
        """The most tokens that a single job can have, up to those asked for."""
        request, one = self.request, self.options[0]
        room = request.budget - (one.total_bytes - one.kv_bytes)
        return budget.largest(
            lambda size: self.model.kv_bytes(size, 1, size, request.on_gpu) <= room, request.context
        )

    @property
    def gpus_needed(self) -> int | None:
        """How many such GPUs hold one copy, spread by layers."""
        one = self.options[0]
        room = self.request.budget - one.overhead_bytes - one.activation_bytes
        shared = one.weights_bytes + one.kv_bytes
        return next((n for n in range(2, MAX_GPUS + 1) if n * room >= shared), None)


def arrange(model: Footprint, request: Demand) -> Plan:
    return Plan(model, request, [_arrange(model, request, copies) for copies in COPIES])


def _arrange(model: Footprint, request: Demand, copies: int) -> Arrangement:
    on_gpu, context = request.on_gpu, request.context
    overhead = _overhead_bytes(on_gpu)

    def room(slots: int) -> int:
        fixed = model.weights_bytes + overhead + _activation_bytes(model, slots, on_gpu, context)
        return max(0, request.budget // copies - fixed)

    def pool(kv_tokens: int, jobs: int) -> int:
        return model.kv_bytes(kv_tokens, jobs, context, on_gpu)

    # More slots need more room for logits, so it is the most slots that still hold a job each.
    choices = range(budget.max_slots(on_gpu), 0, -1)
    slots = next((each for each in choices if room(each) >= pool(each * context, each)), 1)
    left = room(slots)
    jobs = budget.largest(lambda jobs: pool(jobs * context, jobs) <= left, left)
    if jobs and slots < choices[0]:
        jobs = slots
    # A GPU worker takes all the room, as a prefix cache; on a CPU that would starve the machine.
    kv_tokens = slots * context
    if on_gpu and jobs:
        most = max(kv_tokens, left // (model.kv.full or model.kv.per_token))
        kv_tokens = budget.largest(lambda tokens: pool(tokens, slots) <= left, most)
    return Arrangement(
        copies=copies,
        jobs=copies * jobs,
        concurrency=slots,
        kv_tokens=kv_tokens,
        weights_bytes=copies * model.weights_bytes,
        overhead_bytes=copies * overhead,
        activation_bytes=copies * _activation_bytes(model, slots, on_gpu, context),
        kv_bytes=copies * pool(kv_tokens, slots),
    )


def usual_context(model: Footprint) -> int:
    return min(model.context_length, DEFAULT_CONTEXT)


def least_bytes(
    model: Footprint, kv_tokens: int, slots: int | None, on_gpu: bool, devices: int
) -> int:
    """Estimate what a worker with this KV pool takes on each of its `devices`."""
    spread = (model.weights_bytes + model.kv_bytes(kv_tokens, 1, kv_tokens, on_gpu)) // devices
    step = _activation_bytes(model, slots or budget.max_slots(on_gpu), on_gpu, kv_tokens)
    return spread + step + _overhead_bytes(on_gpu)


def _overhead_bytes(on_gpu: bool) -> int:
    return budget.CUDA_CONTEXT_BYTES if on_gpu else CPU_PROCESS_BYTES


def _activation_bytes(model: Footprint, slots: int, on_gpu: bool, context: int) -> int:
    """Estimate the largest step: one layer's widest tensors, the logits twice, and an image."""
    layer = model.step_tokens(slots, on_gpu) * (8 * model.hidden_size + 3 * model.inner_size)
    logits = 2 * (slots + model.scored_rows) * model.vocabulary_size
    images = model.image_bytes(on_gpu, context)
    return layer * (model.value_bytes if on_gpu else 4) + logits * 4 + images
