"""Compiles what the launchers really launch, for GPUs that are not there. Prints a JSON report.

It is a program of its own because a process either interprets Triton or compiles it.
"""

import json
import re
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.kernels.cuda.kernels import TritonKernels
from tokenspool.workers.engine.kernels.interface import (
    Activation,
    Attention,
    DecoderLayer,
    KvShape,
    Mlp,
    Rope,
)
from tokenspool.workers.engine.kernels.sampling import SamplingParams

DTYPE = torch.bfloat16


class AbsentGpu:
    def __init__(self, capability: int):
        self._capability = capability

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability, 32)

    def get_current_device(self) -> int:
        return self._capability  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0


def launch_everything() -> None:
    kernels = TritonKernels(torch.device("cpu"), DTYPE)
    batch = StepBatch([Chunk([0, 0], 0, [0], True), Chunk([0], 0, [1], True)])

    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=DTYPE)

    # Qwen3-8B's heads, on a narrow hidden state that keeps the matrix products quick.
    shape, width = KvShape(8, 128, 128), 64
    sizes = [(48 * 128, width), (width, 32 * 128), (2 * width, width), (width, width)]
    linears = [kernels.linear(zeros(*s), None, Activation(i == 2)) for i, s in enumerate(sizes)]
    norms = (zeros(width), zeros(width), zeros(128), zeros(128))
    layer = DecoderLayer(
        *linears[:2], Mlp(*linears[2:]), *norms, shape, Attention(32, 0.1), range(64)
    )
    # Gemma's gate and float32 norms, with Phi's partial RoPE; and a layer with no RoPE at all.
    gate_up = replace(linears[2], activation=Activation.GELU_TANH)
    norm = zeros(width).float()
    other = replace(layer, mlp=Mlp(gate_up, linears[3]), rope=range(16, 64), mlp_output_norm=norm)
    layers = [layer, replace(layer, rope=range(0)), other]
    run = kernels.decoder_layers(
        Rope(*torch.zeros(2, 64)), layers, [kernels.kv_layer(shape, 2)] * len(layers), 1e-6
    )
    run(zeros(3, width), batch)

    # Gemma's wide heads, with every variant at once.
    options = Attention(8, 0.1, window=512, softcap=50.0, sinks=zeros(8))
    kv = kernels.kv_layer(KvShape(4, 256, 256), 2)
    kv.attend(zeros(3, 8, 256), zeros(3, 4, 256), zeros(3, 4, 256), batch, options)
    kernels.sample_async(torch.zeros(1, 151_936), [SamplingParams(1.0, 0.9, 0.0, 0)])


def main() -> None:
    report = []
    launch = triton.JITFunction.run

    def compile_only(function, *args, **options):
        kernel = launch(function, *args, **options | {"warmup": True})
        report.append(
            {
                "name": kernel.name,
                "capability": kernel.metadata.target.arch,
                "shared_bytes": kernel.metadata.shared,
                "binary_bytes": len(kernel.asm["cubin"]),
                "tensor_cores": bool(re.search(r"\b(wg)?mma\.(mma_a)?sync", kernel.asm["ptx"])),
            }
        )

    triton.JITFunction.run = compile_only
    for capability in sys.argv[1:]:
        triton.runtime.driver.set_active(AbsentGpu(int(capability)))
        launch_everything()
    print(json.dumps(report))


if __name__ == "__main__":
    main()
