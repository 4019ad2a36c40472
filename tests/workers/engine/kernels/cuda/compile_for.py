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
from tokenspool.workers.engine.kernels.cuda import attention, products
from tokenspool.workers.engine.kernels.cuda.card import Card
from tokenspool.workers.engine.kernels.cuda.kernels import TritonKernels
from tokenspool.workers.engine.kernels.interface import (
    Activation,
    Attention,
    DecoderLayer,
    KvShape,
    Mixture,
    Mlp,
    Rope,
)
from tokenspool.workers.engine.kernels.sampling import SamplingParams

DTYPE = torch.bfloat16 if int(sys.argv[1]) >= 80 else torch.float16


class AbsentGpu:
    def __init__(self, capability: int):
        self._capability = capability

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability, 32)

    def get_current_device(self) -> int:
        return self._capability  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0


def launch_everything(card: Card) -> None:
    kernels = TritonKernels(torch.device("cpu"), DTYPE)

    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=DTYPE)

    def linear(outputs, inputs, activation=Activation.NONE, fp8=False, bias=False):
        weight, bias = zeros(outputs, inputs), zeros(outputs) if bias else None
        if fp8:
            return kernels.fp8_linear(weight.to(products.FP8), zeros(outputs), bias, activation)
        return kernels.linear(weight, bias, activation)

    # Qwen3-8B's heads, on a narrow hidden state.
    shape, width = KvShape(8, 128, 128), 256

    def layer_of(fp8):
        mlp = Mlp(linear(2 * width, width, Activation.SILU, fp8), linear(width, width, fp8=fp8))
        around = linear(48 * 128, width, fp8=fp8), linear(width, 32 * 128, fp8=fp8)
        norms = (zeros(width), zeros(width), zeros(128), zeros(128))
        layer = DecoderLayer(*around, mlp, *norms, shape, Attention(32, 0.1), range(64))
        experts = Mixture(
            linear(60, width), kernels.stack([mlp] * 60), 4, fp8, mlp, linear(1, width)
        )
        return layer, replace(layer, mlp=experts)

    layers = [*layer_of(False), *layer_of(card.capability >= 89)]
    # Gemma's gate and float32 norms, with Phi's partial RoPE; and OLMoE's norms, with no RoPE.
    mlp = Mlp(linear(2 * width, width, Activation.GELU_TANH, bias=True), layers[0].mlp.down)
    norms = {"query_norm": zeros(32 * 128), "key_norm": zeros(8 * 128)}
    layers.append(
        replace(layers[0], mlp=mlp, rope=range(16, 64), mlp_output_norm=zeros(width).float())
    )
    layers.append(replace(layers[0], rope=range(0), **norms))
    pool = [kernels.kv_layer(shape, 2)] * len(layers)
    batch = StepBatch([Chunk([0, 0], 0, [0], True), Chunk([0], 0, [1], True)])
    kernels.decoder_layers(Rope(*torch.zeros(2, 64)), layers, pool, 1e-6)(zeros(3, width), batch)
    # The largest tiles, of which no small step needs any.
    for fp8 in {False, card.capability >= 89}:
        large = linear(2048, 256, Activation.CLAMPED_SILU, fp8, bias=True)
        kernels.products.in_triton(large.take(zeros(2048, 256)), large.matrix, 2048)

    # Gemma's wide heads, and gpt-oss's, with every variant at once.
    for kv_heads, size in (4, 256), (1, 64):
        options = Attention(8, 0.1, window=512, softcap=50.0, sinks=zeros(8))
        kv = kernels.kv_layer(KvShape(kv_heads, size, size), 2)
        kv.attend(zeros(3, 8, size), *zeros(2, 3, kv_heads, size), batch, options)
    kernels.sample_async(torch.zeros(1, 151_936), [SamplingParams(1.0, 0.9)])


def main() -> None:
    report = {}
    launch = triton.JITFunction.run

    def compile_only(function, *args, **options):
        kernel = launch(function, *args, **options | {"warmup": True})
        layouts = re.findall(r"nvidia_mma<.*warpsPerCTA = \[\d+, (\d+)\]", kernel.asm["ttgir"])
        report[kernel.hash] = {
            "name": kernel.name,
            "capability": kernel.metadata.target.arch,
            "shared_bytes": kernel.metadata.shared,
            "binary_bytes": len(kernel.asm["cubin"]),
            "tensor_cores": bool(re.search(r"\b(wg)?mma\.(mma_a)?sync", kernel.asm["ptx"])),
            "loads_ahead": "cp.async" in kernel.asm["ptx"],
            "warps_in_a_row": sorted(set(map(int, layouts))),
            "queries": dict(zip(function.arg_names, args, strict=False)).get("QUERIES"),
            "head_size": dict(zip(function.arg_names, args, strict=False)).get("KEY_SIZE"),
        }

    triton.JITFunction.run = compile_only
    products.Products._try_cublas = lambda _, weight: len(weight) > 1
    products.Products._in_cublas = lambda _, x, weight: torch.zeros(
        len(x), len(weight), dtype=DTYPE
    )
    card = Card(*map(int, sys.argv[1:]))
    attention.card_of = products.card_of = lambda device: card
    triton.runtime.driver.set_active(AbsentGpu(card.capability))
    launch_everything(card)
    print(json.dumps(list(report.values())))


if __name__ == "__main__":
    main()
