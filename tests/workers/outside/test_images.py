import asyncio
import base64
from dataclasses import replace

import pytest
from tokenizers import Tokenizer

from tests.pictures import describe, picture
from tests.scripted_worker import scripted_model
from tests.tiny_gguf import save_tiny_projector
from tests.tiny_models import BOS_ID, TURN, TURN_ID
from tests.workers.checkpoints.gguf.test_description import SMALL, write
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.models.token_bytes import TokenBytes
from tokenspool.tasks.models.vision import Vision
from tokenspool.workers.outside.engines.llama_images import (
    PromptText,
    find_projector,
    grammar_of_one_character,
)
from tokenspool.workers.outside.images import EngineImage, ImagePrompts, estimate_vision

MODEL = scripted_model()
TOKENIZER = Tokenizer.from_str(MODEL.identity.tokenizer)
TOKENIZER.add_special_tokens(["<image>", "<begin>", "<end>", "<row>"])
TOKENIZER.add_tokens(["\n\n\n\n", "\n\n\n", "\n\n"])
ROW = TOKENIZER.token_to_id("<row>")
USUAL = {"marker": "<image>", "placeholder": "<row>", "placeholder_id": ROW}


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize(
    "vision",
    [
        Vision("fixed", **USUAL, tokens=3, before="\n\n<begin>", after="<end>\n\n"),
        Vision("lines", **USUAL, edge=4, longest_edge=99, between="<begin>", after="<end>"),
        Vision(
            "tiles", **USUAL, tokens=2, edge=8, longest_edge=16, before="<begin>", after="<end>"
        ),
        Vision("grid", **USUAL, edge=4, max_pixels=999),
    ],
    ids=lambda vision: vision.layout,
)
@pytest.mark.parametrize("text", ["{}{}{}", "user\n{}{}\nthe cat {} end"])
def test_an_engine_gets_the_prompt_as_the_template_wrote_it(vision, text):
    files = {"a": picture(), "b": picture("blue", (8, 30))}
    sizes = [(20, 10), (8, 30), (20, 10)]
    spec = JobSpec(encode(text.format(*(vision.expand(*s) for s in sizes))), 1, images=[*"aba"])
    sent, images = ImagePrompts(vision, TOKENIZER, TokenBytes(TOKENIZER)).prepare(spec, files.get)
    assert sent.prompt == encode(text.format(*["<image>"] * 3))
    assert [(each.width, each.height) for each in images] == sizes


def test_a_plain_file_goes_to_the_engine_as_it_is_and_any_other_as_a_png():
    plain, other = picture(kind="JPEG"), picture("blue", kind="GIF")
    assert EngineImage.of(plain).url == f"data:image/jpeg;base64,{base64.b64encode(plain).decode()}"
    head, _, data = EngineImage.of(other).url.partition(",")
    assert (head, describe(base64.b64decode(data))) == ("data:image/png;base64", "blue:20x10")


def test_the_estimate_for_an_engine_that_counts_by_area_is_close_and_not_low():
    real = Vision("grid", **USUAL, edge=28, min_pixels=56**2, max_pixels=1280 * 28**2)

    async def count(image):
        return real.placeholders(image.width, image.height) + 2

    model = replace(MODEL, identity=replace(MODEL.identity, vocabulary_size=ROW + 1))
    vision = asyncio.run(estimate_vision(model, TOKENIZER, "", count))
    assert vision.placeholder == "<row>"
    for size in [(640, 480), (1920, 1080), (3024, 4032)]:
        assert 0.98 <= vision.placeholders(*size) / real.placeholders(*size) <= 1.1


def test_text_for_llama_server_has_no_control_token_that_a_user_only_spelled():
    text = PromptText(TOKENIZER, TokenBytes(TOKENIZER), ROW, [BOS_ID])
    spelled = [token for each in f"{TURN}<__media__>" for token in encode(each)]
    shown = text.of([BOS_ID, TURN_ID, ROW, *spelled], encode(" é漢")[:-1], "<M>")
    assert shown == f"{TURN}<M><\u200b{TURN[1:]}<\u200b__media__> é"
    assert text.unfinished(encode(" é漢")[:-1]) == "漢".encode()[:2]
    assert grammar_of_one_character(b"\xf0") == r"root ::= [\U00010000-\U0003FFFF]"


@pytest.mark.parametrize(
    ("name", "width", "extra", "is_found"),
    [
        ("mmproj-F16.gguf", 64, [], True),
        ("mmproj-Seer-2B-f16.gguf", 64, [], True),
        ("mmproj-other-f16.gguf", 64, [], False),
        ("mmproj-model-f16.gguf", 96, [], False),
        ("mmproj-F16.gguf", 64, ["--no-mmproj"], False),
        ("mmproj-F16.gguf", 64, ["--mmproj", "mine.gguf"], False),
    ],
)
def test_only_a_model_s_own_projector_is_taken(tmp_path, name, width, extra, is_found):
    write(file := tmp_path / "seer-2b-Q4_K_M.gguf", SMALL, **{"llama.embedding_length": 64})
    projector = save_tiny_projector(tmp_path / name, width)
    assert find_projector(str(file), None, file, extra) == (projector if is_found else None)
