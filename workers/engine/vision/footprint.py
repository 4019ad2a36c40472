"""The memory that images take, worked out from a model's configuration."""

from copy import deepcopy
from typing import Any

import torch
import transformers

from tokenspool.tasks.models.vision import Vision
from tokenspool.workers.engine.memory.budget import MIB

# The rows of images that no job needs just now are kept up to this size, on the host.
CACHE_BYTES = 256 * MIB
# A decoded photo of 24 megapixels, and the processor's copies of it, on the host.
PHOTO_BYTES = 384 * MIB
# What a layer holds at once for each patch, in states and in the MLP's inner rows.
STATES, INNER_ROWS = 14, 3


def tower_config(whole: Any) -> Any:
    """Return a model's config with next to nothing left of its text model."""
    config = deepcopy(whole)
    text = config.get_text_config()
    text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
    if getattr(text, "layer_types", None):
        text.layer_types = []
    for each in (config, text):
        vars(each).pop("quantization_config", None)
    return config


def mutual_rows(whole: Any) -> int:
    """Count an image's rows if they see one another, and so must be computed in one step."""
    return int(whole.mm_tokens_per_image) if whole.model_type == "gemma3" else 0


def tower_bytes(whole: Any, dtype: torch.dtype) -> int:
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(tower_config(whole))
    return int(model.num_parameters() * dtype.itemsize)


def working_bytes(
    whole: Any, vision: Vision, dtype: torch.dtype, on_gpu: bool, context: int
) -> int:
    """Estimate what the largest image takes on the tower's device. Measuring could take minutes."""
    tower = whole.vision_config
    patches = _most_patches(tower, vision, on_gpu, context)
    values: int = patches * (STATES * tower.hidden_size + INNER_ROWS * tower.intermediate_size)
    if vision.layout == "lines":
        values += patches**2  # Pixtral makes a mask, even for one image.
    return values * dtype.itemsize if on_gpu else values * 4 + CACHE_BYTES + PHOTO_BYTES


def _most_patches(tower: Any, vision: Vision, on_gpu: bool, context: int) -> int:
    """Count the patches that go through the tower together, for the largest image that fits."""
    if vision.layout in ("lines", "grid"):
        most = vision.max_pixels or (vision.grid(*[vision.longest_edge] * 2)[0] * vision.edge) ** 2
        return int(min(most, context * vision.edge**2) // tower.patch_size**2)
    tiles = vision.placeholders(1, 1) // vision.tokens if on_gpu else 1
    return int(tiles * (tower.image_size // tower.patch_size) ** 2)
