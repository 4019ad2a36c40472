"""Images on the outside engines, each with a tiny model that takes them."""

import asyncio
import json
from dataclasses import replace

import httpx
import pytest
from PIL import Image
from tokenizers import Tokenizer

from tests.deployment import Deployment, text_of
from tests.engines.gate import Gate
from tests.engines.servers import KEY, LlamaServer, Vllm
from tests.engines.stage import (
    GREEDY,
    TOKENIZER,
    Stage,
    favouring,
    save_model,
    tokens_of,
)
from tests.pictures import inline, picture, saved
from tests.tiny_gguf import save_tiny_projector
from tests.tiny_models import SIZES, save_tiny_vision_model
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.models.token_bytes import TokenBytes
from tokenspool.workers.outside.engines.interface import Tokens
from tokenspool.workers.outside.engines.registry import ENGINES
from tokenspool.workers.outside.http import HttpClient

pytestmark = pytest.mark.slow

RED, BLUE = picture("red", (40, 30)), picture("blue", (30, 50))
ASKED = {"type": "text", "text": "tell me about this"}
# Single letters, so that the text has no other tokens than those that made it.
LETTERS = GREEDY | favouring("bfjqvxz") | {"max_tokens": 8}


@pytest.fixture(
    scope="module", params=["llama-server", pytest.param("vllm", marks=pytest.mark.vllm)]
)
def seeing(request, redis_program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    with Deployment() as deployment:
        if request.param == "vllm":
            save_tiny_vision_model(folder, "idefics3", head_dim=32)
            processor = {"processor_class": "Idefics3Processor", "image_seq_len": 4}
            (folder / "processor_config.json").write_text(json.dumps(processor))
            server = Vllm(deployment, folder, options=("--enable-scale-out",))
        else:
            tokenizer = Tokenizer.from_str(TOKENIZER.to_str())
            tokenizer.add_special_tokens(["<spare>"])
            projector = save_tiny_projector(folder / "mmproj.gguf", SIZES["hidden_size"])
            options = ("--mmproj", projector, "--no-mmproj-offload")
            server = LlamaServer(
                deployment, save_model(folder, tokenizer=tokenizer), options=options
            )
        with Gate(server.port) as gate:
            yield Stage(deployment, request.param, folder, server, gate)


def chat(*images):
    return [{"role": "user", "content": [*map(inline, images), ASKED]}]


def scores(seeing, *images):
    events = seeing.events(None, messages=chat(*images), logprobs=2, **LETTERS)
    assert all(len(event["top_logprobs"]) == 2 for event in events[:-1])
    return [event["logprob"] for event in events[:-1]]


def test_the_text_and_the_count_of_tokens_are_those_of_the_engine_s_own_chat(seeing):
    body = {"messages": chat(RED), "chat_template_kwargs": {"enable_thinking": True}, **LETTERS}
    url, headers = f"{seeing.server.url}/v1/chat/completions", {"Authorization": f"Bearer {KEY}"}
    theirs = httpx.post(url, json=body, headers=headers, trust_env=False, timeout=60).json()
    ours = seeing.http.post("/v1/chat/completions", json=body).json()
    assert ours["choices"][0]["message"]["content"] == theirs["choices"][0]["message"]["content"]
    bos = seeing.engine == "llama-server"  # It adds one, which this template does not write.
    assert ours["usage"]["prompt_tokens"] + bos == theirs["usage"]["prompt_tokens"]


def test_the_engine_s_counts_give_an_estimate_for_a_family_that_is_not_known_here(seeing):
    registry = Registry(seeing.redis)
    model = registry.model(registry.catalog().find("m").queue)
    known, tokenizer = model.name.vision, Tokenizer.from_str(model.identity.tokenizer)
    tokens = Tokens(TokenBytes(tokenizer), model.identity.vocabulary_size)
    engine = ENGINES[seeing.engine].client(HttpClient(seeing.server.url, KEY), "", tokens)

    async def estimate():
        await engine.status()
        return await engine.vision(replace(model, name=replace(model.name, vision=None)), tokenizer)

    vision = asyncio.run(estimate())
    exact = len(tokenizer.encode(known.expand(90, 90), add_special_tokens=False))
    assert (vision.marker, vision.placeholders(90, 90)) == (known.marker, exact)


def test_each_image_counts_in_its_order_and_reaches_the_engine_upright(seeing):
    assert scores(seeing, RED, BLUE) != pytest.approx(scores(seeing, BLUE, RED), abs=1e-3)
    upright = Image.linear_gradient("L").resize((40, 30)).convert("RGB")
    (exif := Image.Exif())[0x0112] = 6
    turned = saved(upright.transpose(Image.Transpose.ROTATE_90), "WEBP", lossless=True, exif=exif)
    assert scores(seeing, turned) == pytest.approx(scores(seeing, saved(upright)), abs=1e-3)


def test_a_job_that_is_taken_over_at_any_token_has_the_same_events(seeing):
    whole, resumed = seeing.from_every_offset(None, messages=chat(RED, BLUE), **LETTERS)
    assert resumed == [whole] * len(resumed)


def test_a_takeover_amid_a_character_finishes_it_and_keeps_to_the_schema(seeing):
    schema = {"type": "string", "pattern": "^[äöü漢字]{4}$"}
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    fields = {"messages": chat(RED), "response_format": form, "max_tokens": 30, **GREEDY}
    whole, resumed = seeing.from_every_offset(None, **fields)
    assert len(tokens_of(whole)) > 8
    for events in (whole, *resumed):
        assert set(text := json.loads(text_of(events))) <= set("äöü漢字")
        assert len(text) == 4
