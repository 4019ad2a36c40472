"""A model's family, size and precision, which are only for showing in a list of models."""

import json
import math
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenspool.tasks.models.model import Summary
from tokenspool.workers.checkpoints.files import weights_in
from tokenspool.workers.checkpoints.gguf.header import Header

# By a GGUF file's `general.file_type`.
FILE_TYPES = {
    **{0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K"},
    **{11: "Q3_K_S", 12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S"},
    **{17: "Q5_K_M", 18: "Q6_K", 25: "IQ4_NL", 30: "IQ4_XS", 32: "BF16", 38: "MXFP4"},
}
MAX_HEADER_BYTES = 2**26


def summarize_gguf(headers: list[Header]) -> Summary:
    metadata = headers[0].metadata
    family = str(metadata.get("general.architecture", ""))
    return {
        "format": "gguf",
        "family": family,
        "precision": FILE_TYPES.get(_number(metadata.get("general.file_type", -1)), ""),
        "parameters": sum(math.prod(t.shape) for each in headers for t in each.tensors.values()),
        "width": _number(metadata.get(f"{family}.embedding_length")),
    }


def summarize_folder(folder: Path, config: dict[str, Any]) -> Summary:
    """Summarize what is there. An outside engine's folder may have no weights."""
    counts = Counter[str]()
    # Loading says what is wrong with a file. Packed tensors' shapes do not count their weights.
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        for file in [] if config.get("quantization_config") else weights_in(folder):
            for tensor in _tensors_in(file):
                counts[str(tensor["dtype"])] += int(math.prod(tensor["shape"]))
    return {
        "format": "safetensors" if counts else "",
        "family": str(config.get("model_type", "")),
        "precision": counts.most_common(1)[0][0] if counts else "",
        "parameters": counts.total(),
        "width": _number(config.get("hidden_size")),
    }


def _tensors_in(file: Path) -> list[dict[str, Any]]:
    if file.suffix != ".safetensors":
        return []
    with file.open("rb") as opened:
        size = min(int.from_bytes(opened.read(8), "little"), MAX_HEADER_BYTES)
        header = json.loads(opened.read(size))
    return [tensor for name, tensor in header.items() if name != "__metadata__"]


def _number(value: object) -> int:
    return value if isinstance(value, int) else 0
