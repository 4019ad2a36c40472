"""What a checkpoint's quantization_config says, and how its quantized matrices are then read."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import torch

from tokenspool.workers.engine.loading.errors import NeedsOtherEngineError, UnsupportedModelError
from tokenspool.workers.engine.loading.stored import Tensors
from tokenspool.workers.engine.quantization import fp8, mxfp4
from tokenspool.workers.engine.quantization.held import HeldMatrix
from tokenspool.workers.engine.quantization.modules import Weight
from tokenspool.workers.engine.quantization.packed import WIDTHS, Packing, packed_weight
from tokenspool.workers.engine.quantization.weight import (
    GROUP,
    Format,
    Offset,
    QuantizedRows,
    QuantizedWeight,
)

PACKINGS = {
    ("awq", "gemm"): Packing.AWQ,
    ("gptq", "gptq"): Packing.GPTQ,
    ("gptq", "gptq_v2"): Packing.GPTQ_V2,
    ("compressed-tensors", "pack-quantized"): Packing.COMPRESSED,
}
# What a method's format is where config.json does not say.
USUAL_FORMATS = {"awq": "gemm", "gptq": "gptq", "compressed-tensors": "dense"}
FP8_METHODS = ("fp8", "fbgemm_fp8")
FP8_FORMATS = ("float-quantized", "naive-quantized")  # of compressed-tensors


class Scheme(Protocol):
    """A kind of quantized matrix. A refusal's message is a clause to follow the matrix's name."""

    @property
    def name(self) -> str: ...

    def outline(self, path: str, outputs: int, inputs: int) -> Weight | None:
        """Stand in for one of the layers' matrices, as most such checkpoints have it."""

    def is_quantized(self, tensors: Tensors) -> bool: ...

    def read(self, tensors: Tensors, outputs: int, inputs: int) -> Weight: ...


@dataclass(frozen=True)
class Integers:
    """What config.json says of the matrices. Single ones may differ, as their tensors show."""

    packing: Packing
    bits: int
    group_size: int  # -1 for a whole row
    has_zero_points: bool = True

    @property
    def name(self) -> str:
        return f"{self.packing.value} int{self.bits}"

    def outline(self, path: str, outputs: int, inputs: int) -> Weight:
        _check_groups(inputs)
        offset = Offset.ZERO_POINT if self.has_zero_points else Offset.CENTRE
        form = Format(self.bits, math.gcd(inputs, max(0, self.group_size)), offset)
        return HeldMatrix(form, outputs, inputs).weight()

    def is_quantized(self, tensors: Tensors) -> bool:
        return self.packing.codes_name in tensors

    def read(self, tensors: Tensors, outputs: int, inputs: int) -> Weight:
        return packed_weight(self.packing, tensors, outputs, inputs, self.group_size)


class Fp8:
    """Any scales for inputs or for KV go unused, since each row of inputs gets its own."""

    name = fp8.FP8

    def outline(self, path: str, outputs: int, inputs: int) -> Weight:
        return fp8.unread(outputs, inputs)

    def is_quantized(self, tensors: Tensors) -> bool:
        return "weight" in tensors and tensors["weight"].itemsize == 1

    def read(self, tensors: Tensors, outputs: int, inputs: int) -> Weight:
        # Despite its name, the second multiplies the codes too.
        codes = tensors["weight"]
        scales = tensors.get("weight_scale", tensors.get("weight_scale_inv"))
        if codes.dtype != fp8.CODE_TYPE:
            raise NeedsOtherEngineError(f"is in {codes.dtype}, and not in {fp8.CODE_TYPE}")
        if codes.shape != (outputs, inputs):
            raise UnsupportedModelError(f"has the shape {[*codes.shape]}, not {[outputs, inputs]}")
        if scales is None:
            raise UnsupportedModelError("lacks its weight_scale")
        if scales.numel() != 1 and scales.shape not in ((outputs,), (outputs, 1)):
            raise NeedsOtherEngineError("has neither one scale nor one for each output")
        if not scales.float().isfinite().all():
            raise UnsupportedModelError("has scales that are no numbers")
        rows = fp8.Fp8Rows(codes, scales.float().flatten().expand(outputs).clone())
        return fp8.Fp8Weight(outputs, inputs, cache(rows.to))


class Mxfp4:
    """gpt-oss's experts. A block of 32 weights has 16 bytes, with the low bits first."""

    name = "MXFP4"

    def outline(self, path: str, outputs: int, inputs: int) -> Weight | None:
        if ".experts." not in path:
            return None
        _check_groups(inputs)
        return HeldMatrix(mxfp4.FORMAT, outputs, inputs).weight()

    def is_quantized(self, tensors: Tensors) -> bool:
        return "blocks" in tensors

    def read(self, tensors: Tensors, outputs: int, inputs: int) -> Weight:
        shapes = {"blocks": (outputs, inputs / GROUP, 16), "scales": (outputs, inputs / GROUP)}
        for name, shape in shapes.items():
            part = tensors.get(name)
            if part is None or (part.dtype, tuple(part.shape)) != (torch.uint8, shape):
                raise UnsupportedModelError(f"has no {name} that fit its config.json")

        def read(start: int, stop: int) -> QuantizedRows:
            pairs, exponents = (tensors[name][start:stop] for name in shapes)
            nibbles = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)
            rows = mxfp4.mxfp4_rows(nibbles, exponents)
            if not rows.scales.isfinite().all():
                raise UnsupportedModelError("has scales that are no numbers, or beyond 65,536")
            return rows

        return QuantizedWeight(mxfp4.FORMAT, outputs, inputs, read)


def read_scheme(given: dict[str, Any], model_type: str) -> Scheme:
    """Read a quantization_config, and refuse a kind that is not read here."""
    method = str(given.get("quant_method") or "a method with no name").lower()
    names = ["checkpoint_format", "format"] if method != "awq" else ["version", "format"]
    kind = str(next(filter(None, map(given.get, names)), USUAL_FORMATS.get(method))).lower()
    kind = "marlin" if given.get("is_marlin_format") else kind
    kind = "llm-awq" if given.get("backend") == "llm-awq" else kind

    def refusal(how: str) -> NeedsOtherEngineError:
        return NeedsOtherEngineError(f"its weights are quantized with {method}{how}")

    if method == "mxfp4":
        if model_type != "gpt_oss":
            raise refusal(", which is read here only for gpt-oss")
        return Mxfp4()
    if method in FP8_METHODS:
        if given.get("weight_block_size"):
            raise refusal(", with a scale for each block and not for each tensor or channel")
        return Fp8()
    sparsity = (given.get("sparsity_config") or {}).get("format", "dense")
    if given.get("transform_config") or sparsity != "dense":
        raise refusal(", and rotated or stored sparse")
    if method == "compressed-tensors" and kind in FP8_FORMATS:
        for group in given["config_groups"].values():
            weights = group["weights"]
            if (weights.get("type"), weights["num_bits"]) != ("float", 8):
                raise refusal(f" as {kind}, but not to FP8")
            if (strategy := weights.get("strategy") or "tensor") not in ("tensor", "channel"):
                raise refusal(f", with a scale for each {strategy} and not each tensor or channel")
        return Fp8()
    if not (packing := PACKINGS.get((method, kind))):
        known = " or ".join(each for name, each in PACKINGS if name == method)
        others = ", ".join([*USUAL_FORMATS, *FP8_METHODS, "mxfp4"])
        raise refusal(f" as {kind}, not as {known}" if known else f", not with one of {others}")
    schemes = []
    if packing == Packing.COMPRESSED:
        for group in given["config_groups"].values():
            weights = group["weights"]
            strategy = weights.get("strategy") or "group"
            if group.get("input_activations") or group.get("output_activations"):
                raise refusal(", and so are its activations")
            if weights.get("type", "int") != "int" or strategy not in ("group", "channel"):
                raise refusal(", but not to integers by group or by channel")
            bits, size = int(weights["num_bits"]), int(weights.get("group_size") or -1)
            schemes.append(Integers(packing, bits, size, not weights.get("symmetric", True)))
    else:
        bits = int(given.get("bits") or given.get("w_bit") or 4)
        schemes.append(Integers(packing, bits, int(given.get("group_size") or 128)))
    for scheme in schemes:
        if scheme.bits not in (widths := (4,) if packing == Packing.AWQ else WIDTHS):
            raise refusal(f" to {scheme.bits} bits, not to {' or '.join(map(str, widths))}")
        if scheme.group_size > 0 and scheme.group_size % GROUP:
            raise refusal(f" in groups of {scheme.group_size}, which is no multiple of {GROUP}")
    return schemes[0]


def _check_groups(inputs: int) -> None:
    if inputs % GROUP:
        raise NeedsOtherEngineError(f"has {inputs} inputs, which is no multiple of {GROUP}")
