"""Reading from a model's files whether and how it takes images."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tokenspool.errors import first_line
from tokenspool.tasks.models.vision import Vision
from tokenspool.workers.checkpoints.files import find_file
from tokenspool.workers.pooling.recipe import read_json

log = logging.getLogger(__name__)

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
AROUND_TILES = "<fake_token_around_image>"

MakeVision = Callable[..., Vision]
Spell = Callable[[int], str]


def read_vision(folder: Path, spell: Spell) -> Vision | None:
    """Describe how a model takes images, if it does. `spell` gives a token's text."""
    if not may_take_images(folder):
        return None
    try:
        config = whole_config(folder)
        if not 0 <= config.image_token_id < config.get_text_config().vocab_size:
            raise ValueError("its image token is outside its vocabulary")
        token = spell(config.image_token_id)
        make = partial(
            Vision, marker=token, placeholder=token, placeholder_id=config.image_token_id
        )
        return FAMILIES[config.model_type](make, config, image_processor(folder), spell)
    except Exception as error:
        log.warning("The model takes no images, as its files are unusable: %s", first_line(error))
        return None


def may_take_images(folder: Path) -> bool:
    """Tell from the JSON files alone whether a model may take images, which is quick."""
    if not folder.is_dir() or not any(find_file(folder, n).exists() for n in PROCESSOR_FILES):
        return False
    return read_json(find_file(folder, "config.json")).get("model_type") in FAMILIES


def whole_config(folder: Path) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(
        find_file(folder, "config.json").parent, trust_remote_code=False
    )


def image_processor(folder: Path) -> Any:
    """Load the Pillow image processor even if torchvision is there, as their pixels differ."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    found = (file for name in PROCESSOR_FILES if (file := find_file(folder, name)).exists())
    return AutoImageProcessor.from_pretrained(
        next(found).parent, backend="pil", trust_remote_code=False
    )


def _patches(config: Any) -> int:
    tower = config.vision_config
    return int(tower.image_size // tower.patch_size) ** 2


def _smolvlm(make: MakeVision, config: Any, processor: Any, spell: Spell) -> Vision:
    return make(
        "tiles",
        tokens=_patches(config) // config.scale_factor**2,
        edge=processor.max_image_size["longest_edge"],
        longest_edge=processor.size["longest_edge"] if processor.do_image_splitting else 0,
        before=AROUND_TILES,
        after=AROUND_TILES,
    )


def _pixtral(make: MakeVision, config: Any, processor: Any, spell: Spell) -> Vision:
    return make(
        "lines",
        edge=config.vision_config.patch_size * getattr(config, "spatial_merge_size", 1),
        longest_edge=processor.size["longest_edge"],
        between="[IMG_BREAK]",
        after="[IMG_END]",
    )


def _llava(make: MakeVision, config: Any, processor: Any, spell: Spell) -> Vision:
    tower = config.vision_config.model_type
    if tower == "pixtral":
        return _pixtral(make, config, processor, spell)
    has_class_token = tower == "clip_vision_model"
    drops_first = config.vision_feature_select_strategy == "default"
    return make("fixed", tokens=_patches(config) + has_class_token - drops_first)


def _gemma3(make: MakeVision, config: Any, processor: Any, spell: Spell) -> Vision:
    begin, end = spell(config.boi_token_index), spell(config.eoi_token_index)
    around = {"before": f"\n\n{begin}", "after": f"{end}\n\n"}
    return make("fixed", marker=begin, tokens=config.mm_tokens_per_image, **around)


def _qwen(make: MakeVision, config: Any, processor: Any, spell: Spell) -> Vision:
    return make(
        "grid",
        edge=processor.patch_size * processor.merge_size,
        min_pixels=processor.size["shortest_edge"],
        max_pixels=processor.size["longest_edge"],
    )


# From a config's model_type to the function that describes it.
FAMILIES: dict[str, Callable[[MakeVision, Any, Any, Spell], Vision]] = {
    "gemma3": _gemma3,
    "idefics3": _smolvlm,
    "llava": _llava,
    "mistral3": _pixtral,
    "qwen2_5_vl": _qwen,
    "smolvlm": _smolvlm,
}
