"""An image's tokens at the published models' own sizes, against transformers' arithmetic."""

import random

import numpy as np
import pytest

from tokenspool.tasks.models.model import Identity, Model, Name
from tokenspool.tasks.models.vision import ImageShapeError, Vision

DICE = random.Random(0)
SIZES = [(DICE.randint(45, 9000), DICE.randint(45, 9000)) for _ in range(2000)]
SIZES += [(DICE.randint(1, 200), DICE.randint(1, 200)) for _ in range(500)]
QWEN = Vision("grid", "i", "i", 0, edge=28, min_pixels=3136, max_pixels=12_845_056)


def test_qwen_s_grid_is_its_processor_s():
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    for width, height in SIZES:
        down, across = smart_resize(height, width, 28, QWEN.min_pixels, QWEN.max_pixels)
        assert QWEN.grid(width, height) == (across // 28, down // 28)


def test_mistral_s_lines_are_its_processor_s():
    from transformers.models.pixtral import image_processing_pil_pixtral as pixtral

    vision = Vision("lines", "i", "i", 0, edge=28, longest_edge=1540)
    for width, height in SIZES:
        image = np.broadcast_to(0, (3, height, width))
        down, across = pixtral.get_resize_output_image_size(image, 1540, 28, "channels_first")
        assert vision.grid(width, height) == (across // 28, down // 28)


@pytest.mark.parametrize(("edge", "longest"), [(512, 2048), (384, 1536), (364, 1820), (512, 5000)])
def test_smolvlm_s_tiles_are_its_processor_s(edge, longest):
    from transformers.models.idefics3 import image_processing_pil_idefics3 as idefics

    class Unpainted(idefics.Idefics3ImageProcessorPil):
        def resize(self, image, size, **_):
            return size.width // edge, size.height // edge

    vision, processor = Vision("tiles", "i", "i", 0, 64, edge, longest), Unpainted()
    for width, height in SIZES:
        size = idefics.get_resize_output_image_size(np.broadcast_to(0, (height, width)), longest)
        expected = processor.resize_for_vision_encoder(np.broadcast_to(0, size), edge)
        assert vision.grid(width, height) == expected


def test_an_image_that_is_too_narrow_is_refused():
    assert QWEN.placeholders(200, 1)
    with pytest.raises(ImageShapeError, match="201 by 1 pixels is too narrow"):
        QWEN.expand(201, 1)


def test_it_is_stored_with_its_model():
    model = Model(Name("a", vision=QWEN), Identity("w", 3, [1], "{}"))
    *_, facts, _, tokenizer = model.stored_fields()
    assert Model.from_stored(facts, tokenizer) == model
