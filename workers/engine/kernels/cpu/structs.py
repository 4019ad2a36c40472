"""The C library's structures and signatures, as ctypes sees them."""

import ctypes
from ctypes import Structure, c_double, c_long, c_void_p
from pathlib import Path

from tokenspool.workers.engine.kernels.cpu.build import BuildError, InstructionSet, build


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Quantized(Structure):
    _fields_ = _fields(c_void_p, "strips order") + _fields(
        c_long, "inputs outputs strip_bytes bits block offset sub_block"
    )


class QuantizedRows(Structure):
    _fields_ = _fields(
        c_void_p, "codes scales offsets scale_multipliers offset_multipliers"
    ) + _fields(c_long, "first count")


class Linear(Structure):
    _fields_ = (
        _fields(c_void_p, "weights bias")
        + _fields(c_long, "inputs outputs bf16 activation")
        + _fields(c_void_p, "parts")
        + _fields(c_long, "part_count")
    )


class KvLayer(Structure):
    _fields_ = _fields(c_void_p, "pool") + _fields(c_long, "kv_heads key_size value_size bf16")


class Attention(Structure):
    _fields_ = (
        _fields(c_long, "heads window")
        + _fields(c_double, "scale softcap")
        + _fields(c_void_p, "sinks")
    )


class Batch(Structure):
    _fields_ = (
        _fields(c_void_p, "spans pages slots")
        + _fields(c_long, "span_count rows")
        + _fields(c_void_p, "horizons rope_positions image_rows image_states")
        + _fields(c_long, "image_row_count")
    )


class Tap(Structure):
    _fields_ = _fields(c_void_p, "made given")


class Mlp(Structure):
    _fields_ = _fields(Linear, "gate_up down")


class Mixture(Structure):
    _fields_ = (
        _fields(Linear, "router shared_gate")
        + _fields(ctypes.POINTER(Mlp), "experts")
        + _fields(c_long, "chosen renormalizes has_shared")
    )


class DecoderLayer(Structure):
    _fields_ = (
        _fields(Linear, "qkv output")
        + _fields(Mlp, "mlp")
        + _fields(Mixture, "mixture")
        + _fields(c_void_p, "attention_norm mlp_norm query_norm key_norm")
        + _fields(c_void_p, "attention_output_norm mlp_output_norm")
        + _fields(KvLayer, "kv")
        + _fields(Attention, "attention")
        + _fields(c_long, "query_norm_size key_norm_size first_frequency frequency_count")
        + _fields(c_double, "residual_scale")
        + _fields(Tap, "tap")
    )


class BertLayer(Structure):
    _fields_ = _fields(DecoderLayer, "parts") + _fields(
        c_void_p, "attention_norm_bias mlp_norm_bias"
    )


class Decoder(Structure):
    _fields_ = (
        _fields(Linear, "embedding head")
        + _fields(c_void_p, "layers norm frequencies rope_scales rope_axes")
        + _fields(c_long, "layer_count frequency_count")
        + _fields(c_double, "embedding_scale logit_scale logit_softcap eps")
        + _fields(Tap, "tap")
    )


_SIGNATURES = {
    "lanes": [],
    "grow_thread_pool": [c_long],
    "page_words": [c_void_p],
    "linear": [c_void_p, c_void_p, c_long, c_void_p],
    "look_up": [c_void_p, c_long, c_void_p],
    "pack_rows": [c_void_p, c_void_p],
    "attention": [c_void_p] * 7,
    "decoder": [*[c_void_p] * 6, c_long, c_void_p],
    "bert_layer": [c_void_p, c_void_p, c_double, c_void_p],
    "gelu_tanh": [c_void_p, c_long],
    "layer_norm": [*[c_void_p] * 4, c_long, c_long, c_double],
    "add_into": [c_void_p, c_void_p, c_long, c_long],
    "store_all": [c_void_p, c_long, c_void_p, c_void_p],
    "attend_to_all": [*[c_void_p] * 3, c_long, c_void_p, c_long, c_void_p],
    "search_codes": [c_void_p],
    "sample": [c_void_p, c_long, c_long, c_void_p, c_void_p],
}


def open_library(instructions: InstructionSet, threads: int, cache: Path) -> ctypes.CDLL:
    """Build the library if need be, and start its threads."""
    try:
        library = ctypes.CDLL(str(build(instructions, cache)))
    except OSError as error:
        raise BuildError(f"the library does not load: {error}") from error
    for name, arguments in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = arguments, c_long
    library.grow_thread_pool(threads)
    return library
