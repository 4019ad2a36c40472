"""Every engine makes the vectors that transformers does."""

import asyncio
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModel

from tests.engines.servers import KEY, SERVERS
from tests.engines.stage import BYTES
from tests.programs import needed
from tests.tiny_embedders import (
    POSITIONS,
    save_embedder_as_gguf,
    save_tiny_embedder,
    wordpiece_tokenizer,
)
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.outside.embedding import AttachedEmbedding
from tokenspool.workers.outside.engines.interface import Tokens
from tokenspool.workers.outside.engines.registry import ENGINES
from tokenspool.workers.outside.http import HttpClient

# They take several requests to an outside engine, and the last fills the context.
TEXTS = [
    *(f"Once upon a time: {'zebra, ' * (n % 4)}ÉTÉ" for n in range(150)),
    "the " * (POSITIONS - 2),
]


def expected(folder):
    model, tokenizer = (
        AutoModel.from_pretrained(folder).requires_grad_(False),
        wordpiece_tokenizer(),
    )
    pooled = {t: model(torch.tensor([tokenizer.encode(t).ids]))[0][0].mean(0) for t in set(TEXTS)}
    return np.array([(pooled[text] / pooled[text].norm()).numpy() for text in TEXTS])


@pytest.mark.slow
@pytest.mark.real_worker
@pytest.mark.parametrize(
    "kind", ["builtin", "llama-server", pytest.param("vllm", marks=pytest.mark.vllm)]
)
def test_an_engine_that_the_worker_starts_embeds_as_transformers_does(deployment, tmp_path, kind):
    model = folder = save_tiny_embedder(tmp_path / "model")
    options = ["--name", "tiny", "--engine", kind, "--dtype", "float32"]
    options += ["--matryoshka"] * (kind != "builtin")
    if kind == "llama-server":
        needed(kind)
        model = save_embedder_as_gguf(folder, tmp_path / "model.gguf")
    elif kind == "vllm":
        shutil.which(kind) or pytest.skip("vLLM is not on PATH; see `make test-vllm`")
        options += ["--engine-args=--enforce-eager", "--memory-fraction", "0.2"]
    deployment.redis()
    api = deployment.api()
    deployment.real_worker(model, *options).says("serves tiny with", 900)
    http = deployment.client(api).until_ready()

    data = http.post("/v1/embeddings", json={"input": TEXTS}).raise_for_status().json()["data"]
    cosines = (np.array([each["embedding"] for each in data]) * expected(folder)).sum(1)
    np.testing.assert_allclose(cosines, 1, atol=1e-4)
    assert [worker["engine"] for worker in http.workers()] == [kind]
    assert http.post("/v1/embeddings", json={"input": f"{TEXTS[-1]} a"}).status_code == 400
    cut = http.post("/v1/embeddings", json={"input": "a", "dimensions": 8}).json()
    if kind == "builtin":
        assert "start its worker with --matryoshka" in cut["error"]["message"]
    else:
        assert len(cut["data"][0]["embedding"]) == 8
    refusal = http.post("/v1/completions", json={"prompt": "a"})
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "unsupported_task")


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("kind", ["llama-server", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_a_decoder_embeds_no_key_s_input_from_another_s_cache(deployment, folder, kind):
    server, tokens = SERVERS[kind](deployment, folder, embeds=True), list(range(400, 700))
    engine = ENGINES[kind].client(HttpClient(server.url, KEY), "", Tokens(BYTES, 400))
    made = []

    async def computed(*scopes):
        before = server.computed_tokens()
        specs = [JobSpec(tokens, 0, cache_scope=each, input_lengths=[300]) for each in scopes]
        jobs = [AttachedEmbedding(0, spec, 64) for spec in specs]
        await asyncio.gather(*(job.run(engine, made.append, engine.status) for job in jobs))
        return server.computed_tokens() - before

    async def check():
        assert await computed("") >= 300
        assert await computed("") < 150
        assert await computed("ann") >= 300
        assert await computed(*"bcdefghi") >= 8 * 300

    asyncio.run(check())
    vectors = np.array([np.frombuffer(each.vectors[0], "<f4") for each in made])
    np.testing.assert_allclose(vectors @ vectors[0], 1, atol=1e-4)
