"""Each family's images, against transformers' own processor and model."""

import random
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

from tests.tiny_models import VISION_FAMILIES
from tests.workers.engine.rig import tokens_of
from tests.workers.engine.vision.rig import FILES, Original, SeeingRig, noise, stored
from tokenspool.tasks.images.pixels import upright_rgb
from tokenspool.workers.engine.kernels.cpu import tower as native

TEXT = "tell me about {} and the small {} cat, who said"
IMAGES = [noise(70, 41), noise(23, 90, 1)]


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("family", VISION_FAMILIES)
@pytest.mark.slow
def test_greedy_text_after_images_is_transformers(seeing, original_of, family, kernels):
    rig = seeing(family, kernels)
    prompt, tokens, logprobs = original_of(family).greedy(TEXT, IMAGES)
    spec = rig.spec(TEXT, IMAGES, logprobs=0)
    assert spec.prompt == prompt
    outputs = rig.alone(spec, rig.engine(step_tokens=23))
    assert tokens_of(outputs) == tokens
    assert [each.logprobs.logprob for each in outputs] == pytest.approx(logprobs, abs=2e-4)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_an_images_text_is_the_processors_at_any_size(seeing, original_of, family):
    rig, original, chance = seeing(family), original_of(family), random.Random(0)
    sizes = [(1, 1), (4, 4), (32, 32), (33, 96), (96, 64), (61, 60), (300, 6), (12, 400)]
    sizes += [(chance.randint(5, 250), chance.randint(5, 250)) for _ in range(25)]
    for size in sizes:
        theirs = original.inputs("a{}b", [Image.new("RGB", size)])["input_ids"][0].tolist()
        assert rig.tokenizer.encode(f"a{rig.vision.expand(*size)}b").ids == theirs, size
        assert theirs.count(rig.vision.placeholder_id) == rig.vision.placeholders(*size)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_the_template_that_knows_images_is_published(seeing, family):
    name = seeing(family).name
    assert name.vision.marker in name.chat_template


def test_a_photo_is_counted_as_its_exif_turns_it(seeing, original_of):
    exif = Image.Exif()
    exif[274] = 6
    images = [stored(upright_rgb(FILES[IMAGES[0]]), "JPEG", exif=exif)]
    rig = seeing("qwen2_5_vl")
    _, tokens, _ = original_of("qwen2_5_vl").greedy("{} it", images)
    assert tokens_of(rig.alone(rig.spec("{} it", images))) == tokens


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl"])
def test_an_images_bits_do_not_depend_on_pieces_or_on_what_went_before(seeing, family, monkeypatch):
    tower = seeing(family).encoder.tower
    first, second = (upright_rgb(FILES[digest]) for digest in IMAGES)
    expected = tower.encode(first)
    tower.encode(second)
    monkeypatch.setattr(native, "PIECE_PRODUCTS", 1)
    monkeypatch.setattr(native, "MIN_PIECE_ROWS", 7)
    assert torch.equal(tower.encode(first), expected)


@pytest.mark.slow
def test_the_real_smolvlm_reads_a_sign_as_transformers_does():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    folder = Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
    sign = Image.new("RGB", (480, 110), "white")
    ImageDraw.Draw(sign).text((20, 15), "CLOSED", "red", font_size=72)
    text = "<|im_start|>User:{}What does the sign say?<end_of_utterance>\nAssistant:"
    images, rig = [stored(sign)], SeeingRig(folder)
    prompt, tokens, _ = Original(folder).greedy(text, images, 12)
    spec = rig.spec(text, images, len(tokens))
    assert spec.prompt == prompt
    assert tokens_of(rig.alone(spec)) == tokens
    assert "closed" in rig.tokenizer.decode(tokens).lower()
