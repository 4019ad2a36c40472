"""The built-in engine reads a GGUF file as llama-server does."""

import gguf
import httpx
import pytest
import torch

from tests.engines.servers import KEY, Server
from tests.programs import needed
from tests.tiny_gguf import save_as_gguf
from tests.tiny_models import byte_level_tokenizer, save_tiny_model
from tests.workers.engine.rig import CPU, KERNEL_DIR, random_prompt
from tokenspool.workers.checkpoints.gguf.description import describe_gguf
from tokenspool.workers.engine.batch import Chunk, StepBatch
from tokenspool.workers.engine.loading.gguf.config import MIXTURE_TYPES
from tokenspool.workers.engine.loading.loader import LoadOptions, load

pytestmark = pytest.mark.slow

YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 512}
GEMMA = {"sliding_window": 8, "query_pre_attn_scalar": 16, "num_hidden_layers": 6}


def completions_of(deployment, file):
    exact = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
    server = Server(deployment, needed("llama-server"), "--model", file, "--threads", 1, *exact)

    def complete(**body):
        headers = {"Authorization": f"Bearer {KEY}"}
        url, body = f"{server.url}/completion", body | {"temperature": 0}
        return httpx.post(url, json=body, headers=headers, trust_env=False, timeout=60).json()

    return complete


@pytest.mark.parametrize(
    ("family", "config", "scaling"),
    [
        ("qwen3", {}, YARN | {"yarn_attn_factor": 0.878}),
        ("llama", {}, YARN | {"yarn_beta_fast": 4.0, "yarn_beta_slow": 2.0, "attn_factor": 1.2}),
        ("qwen2", {}, {"type": "linear", "factor": 2.0, "attn_factor": 0.8}),
        ("gemma3_text", GEMMA, YARN | {"attn_factor": 1.2}),
    ],
    ids=["yarn_attn_factor", "yarn_beta", "linear", "two kinds of layer"],
)
def test_the_keys_of_rope_give_llama_server_s_logprobs(
    deployment, tmp_path, family, config, scaling
):
    def add_keys(writer, _):
        for key, value in scaling.items():
            kind = gguf.GGUFValueType.get_type(value)
            kind = gguf.GGUFValueType.UINT32 if isinstance(value, int) else kind
            writer.add_key_value(f"{writer.arch}.rope.scaling.{key}", value, kind)

    folder = save_tiny_model(tmp_path, family, **config)
    assert_same_logprobs(deployment, save_as_gguf(folder, tmp_path / "m.gguf", change=add_keys))


@pytest.mark.parametrize("family", MIXTURE_TYPES.values())
def test_a_mixture_gives_llama_server_s_logprobs(deployment, tmp_path, family):
    # llama.cpp rounds the ends of YaRN's ramp for gpt-oss too, unlike the model's own code.
    config = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
    # Its OLMoE has as many heads of keys as of queries, as the real one has.
    config |= {"gpt_oss": {"sliding_window": 8}, "olmoe": {"num_key_value_heads": 4}}.get(
        family, {}
    )
    folder = save_tiny_model(tmp_path, family, **config)
    assert_same_logprobs(deployment, save_as_gguf(folder, tmp_path / "m.gguf"))


def assert_same_logprobs(deployment, file):
    prompt = random_prompt(40)
    model = load(file, LoadOptions(CPU, KERNEL_DIR)).model
    model.allocate(3)
    ours = model.forward(StepBatch([Chunk(prompt, 0, [0, 1, 2], True)]))[0].log_softmax(0)
    # A token that is a whole character, since the server holds back any other.
    word = byte_level_tokenizer().token_to_id("a")
    body = {"prompt": prompt, "n_predict": 1, "n_probs": 10, "logit_bias": [[word, 100]]}
    [step] = completions_of(deployment, file)(**body)["completion_probabilities"]
    theirs = {each["id"]: each["logprob"] for each in step["top_logprobs"]}
    torch.testing.assert_close(ours[[*theirs]].tolist(), [*theirs.values()], atol=0.02, rtol=0)


@pytest.mark.parametrize(
    "texts",
    [
        ["<|end|>", "<|flush|>", "<|calls|>", "<|begin|>"],
        ["<|fim_prefix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "</s>", "<|end|>"],
        ["<turn|>", "<|tool_response>", "</s>", "[EOT]", "[PAD]"],
    ],
    ids=["solar", "fill in the middle", "gemma 4"],
)
def test_the_ends_are_the_tokens_at_which_llama_server_stops(deployment, tmp_path, texts):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(texts)
    file = save_as_gguf(save_tiny_model(tmp_path, tokenizer=tokenizer), tmp_path / "m.gguf")
    complete = completions_of(deployment, file)
    stops = [
        token
        for token in tokenizer.get_added_tokens_decoder()
        if complete(prompt=[5], n_predict=2, logit_bias=[[token, 100]])["stop_type"] == "eos"
    ]
    assert describe_gguf(file, "m").identity.eos_ids == sorted(stops)
