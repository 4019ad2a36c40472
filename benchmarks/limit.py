"""The most tokens a second that this machine's memory and arithmetic allow on a workload.

Both speeds are the best that torch or a small C loop reaches. A step takes the longer of reading
its weights and KV and of its arithmetic, and a prompt takes its arithmetic. In a mixture, a token
computes only its own experts, and a step reads those that its tokens would choose at random.
Nothing is left for the server or the clients. The host's speed drifts, so a share of the limit is
rough, and can pass 100%.
"""

import ctypes
import math
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.prompt_tokens import prompt_encoder
from benchmarks.workloads import Workload
from tokenspool.workers.checkpoints.files import find_model
from tokenspool.workers.engine.kernels.cpu.build import FLAGS, SOURCES, runnable_sets
from tokenspool.workers.engine.kernels.cpu.memory import own_memory
from tokenspool.workers.engine.loading.loader import open_checkpoint
from tokenspool.workers.hardware import count_cores

# A virtual machine can run at half its speed for seconds.
PROBE_SECONDS = 4


class Machine(NamedTuple):
    bytes_per_s: float
    flops: float
    integer_ops: dict[int, float]  # a second, by the weights' bits

    def __str__(self) -> str:
        four, eight = (self.integer_ops[bits] / 1e9 for bits in (4, 8))
        return (
            f"{self.bytes_per_s / 1e9:.1f} GB/s, {self.flops / 1e9:.0f} GFLOP/s, and"
            f" {four:.0f} G operations/s with 4-bit weights, {eight:.0f} with 8-bit"
        )


def measure_machine() -> Machine:
    """Measure the best that torch or limit.c gets from memory and from arithmetic."""
    torch.set_num_threads(count_cores())
    probe = _compile_probe()
    large = own_memory(2**28).fill_(1)
    reading = _fastest(lambda: probe.read_all(large.data_ptr(), large.nbytes))
    items = 8 * count_cores()
    integer_ops = {
        bits: probe.multiply_all(items, bits) / _fastest(partial(probe.multiply_all, items, bits))
        for bits in (4, 8)
    }
    squares = [torch.ones(1024, 1024, dtype=kind) for kind in (torch.float32, torch.bfloat16)]
    multiplying = min(_fastest(lambda: each @ each) for each in squares)  # noqa: B023
    return Machine(large.nbytes / reading, 2 * 1024**3 / multiplying, integer_ops)


def limit(machine: Machine, model: str, work: Workload) -> float:
    """Compute the most tokens a second for a Llama or a mixture, in bfloat16 or in a GGUF file.

    A step takes the longer of reading its weights and KV and of its arithmetic. A prompt takes its
    arithmetic, with a shared prefix computed and read once. A step reads the experts that its
    tokens would choose at random, which is more than tokens that are alike choose.
    """
    files = find_model(model)
    config = open_checkpoint(files).config
    prompt = len(prompt_encoder(files)(work.prompts("limit")[0]))
    layers, width = config.num_hidden_layers, config.hidden_size
    head_size = getattr(config, "head_dim", None) or width // config.num_attention_heads
    queries, keys = head_size * config.num_attention_heads, head_size * config.num_key_value_heads

    def body_of(tokens: float) -> float:
        """Count the weights of the layers that so many tokens go through."""
        return float(layers * width * (2 * queries + 2 * keys + _mlp_rows(config, tokens)))

    body, head = body_of(1), width * config.vocab_size
    weights = body_of(math.inf) + head
    stored = files.stat().st_size if files.is_file() else 2 * weights
    bits = 8 * stored / weights
    ops = machine.flops if bits >= 16 else machine.integer_ops[8 if bits >= 8 else 4]

    def prefill(start: int, stop: int) -> float:
        attention = 2 * layers * queries * (start + stop) / machine.flops
        return float((stop - start) * (2 * body / ops + attention))

    shared, context = work.shared_words, prompt + work.output_tokens / 2
    prompts = prefill(0, shared) + work.requests * prefill(shared, prompt)
    read = (body_of(work.clients) + head) * bits / 8
    read += 4 * layers * keys * (shared + work.clients * (context - shared))
    attention = 4 * layers * queries * context / machine.flops
    computed = work.clients * (2 * (body + head) / ops + attention)
    step = max(read / machine.bytes_per_s, computed)
    steps = work.requests / work.clients * (work.output_tokens - 1)
    return float(work.requests * work.output_tokens / (prompts + steps * step))


def _mlp_rows(config: Any, tokens: float) -> float:
    """Count an MLP's weights that so many tokens go through, in rows as wide as the model."""
    if not (chosen := getattr(config, "num_experts_per_tok", 0)):
        return float(3 * config.intermediate_size)
    experts = getattr(config, "num_local_experts", 0) or config.num_experts
    size = getattr(config, "moe_intermediate_size", config.intermediate_size)
    shared = getattr(config, "shared_expert_intermediate_size", 0)
    used = experts * (1 - (1 - chosen / experts) ** tokens)
    return float(experts + 3 * (used * size + shared))


def _compile_probe() -> ctypes.CDLL:
    flags = f"{FLAGS} {runnable_sets()[0].flags}".split()
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), Path(folder, "limit.so")
        subprocess.run(["cc", *flags, "-I", SOURCES, source, "-o", library], check=True)
        probe = ctypes.CDLL(str(library))
    probe.read_all.argtypes = ctypes.c_void_p, ctypes.c_long
    probe.multiply_all.argtypes = ctypes.c_long, ctypes.c_long
    probe.multiply_all.restype = ctypes.c_long
    probe.grow_thread_pool(count_cores())
    return probe


def _fastest(work: Callable[[], object]) -> float:
    least, end = math.inf, time.perf_counter() + PROBE_SECONDS
    while (start := time.perf_counter()) < end:
        work()
        least = min(least, time.perf_counter() - start)
    return least
