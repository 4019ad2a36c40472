import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModel

from tests.tiny_embedders import (
    POSITIONS,
    WIDTH,
    add_to_config,
    pooling,
    save_embedder_as_gguf,
    save_modules,
    save_tiny_embedder,
    write_json,
)
from tests.tiny_models import save_tiny_model
from tests.workers.pooling.rig import INPUTS, load, vectors_of
from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers.checkpoints.task import task_of
from tokenspool.workers.pooling.loading import load_pooling_model

POOLINGS = {
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.max(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, 0, range(1, len(states) + 1)),
}
# Every 48th number of what sentence-transformers 6.3.0 gives.
MINILM = {
    "A ferry crosses the fjord twice a day, whatever the weather.": [
        *(0.012173, 0.07946, 0.018727, 0.007664, 0.071675, 0.059808, -0.040903, 0.044281)
    ],
    "Café au lait?": [
        0.018574,
        0.03563,
        -0.007042,
        0.084217,
        -0.009751,
        0.090894,
        0.09693,
        0.025605,
    ],
}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_tiny_embedder(tmp_path_factory.mktemp("bert"), lowercase=False)


@pytest.fixture
def folder(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "model")


@cache
def states_of(folder):
    """Each input's states from transformers, alone and with no padding."""
    model = AutoModel.from_pretrained(folder).requires_grad_(False)
    model = model.encoder if model.config.is_encoder_decoder else model
    return [model(torch.tensor([each]))[0][0].numpy() for each in INPUTS]


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_every_pooling_leaves_the_padding_out(bert, folder):
    save_modules(folder, pooling(list(POOLINGS)))
    pooled = [np.concatenate([f(each) for f in POOLINGS.values()]) for each in states_of(bert)]
    np.testing.assert_allclose(vectors_of(load(folder)), pooled, atol=1e-4)


def test_the_modules_after_the_pooling_run_in_order_and_count_in_the_identity(bert, folder):
    dice = torch.Generator().manual_seed(0)
    shapes = ((24, WIDTH), (24,), (24, 24), (24,), (24,))
    a, bias, b, scale, shift = (torch.randn(each, generator=dice) * 0.2 for each in shapes)
    plain = {"activation_function": "torch.nn.modules.linear.Identity", "use_residual": True}
    queues = set()
    for first in (-a, a):
        save_modules(
            folder,
            pooling("cls"),
            ("Dense", {"bias": True}, {"linear.weight": first, "linear.bias": bias}),
            ("Dense", plain, {"linear.weight": b}),
            ("LayerNorm", {"dimension": 24}, {"norm.weight": scale, "norm.bias": shift}),
            ("Normalize", {}),
        )
        queues.add((source := load(folder)).model.queue)
    x = np.tanh(np.array([each[0] for each in states_of(bert)]) @ a.numpy().T + bias.numpy())
    x += x @ b.numpy().T
    x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(
        vectors_of(source), unit(x * scale.numpy() + shift.numpy()), atol=1e-4
    )
    assert (source.model.identity.dimensions, len(queues)) == (24, 2)


@pytest.mark.parametrize("options", [{}, {"hidden_act": "relu"}, {"is_decoder": True}], ids=str)
def test_a_bert_of_odd_sizes_with_biases_gives_the_vectors_of_transformers(tmp_path, options):
    folder = save_tiny_embedder(tmp_path, hidden_size=42, intermediate_size=51, **options)
    weights, dice = load_file(file := folder / "model.safetensors"), np.random.default_rng(0)
    moved = {name: w + dice.normal(0, 0.2, w.shape).astype("f4") for name, w in weights.items()}
    save_file(moved, file, {"format": "pt"})
    pooled = unit(np.array([each.mean(0) for each in states_of(folder)]))
    source, longer = load(folder), [list(range(5, 45))] * 3
    for others in ([], longer):
        vectors = vectors_of(source, others + INPUTS)[len(others) :]
        np.testing.assert_allclose(vectors, pooled, atol=1e-5)


def test_weights_in_bfloat16_give_nearly_the_same_vectors_from_half_the_bytes(bert):
    whole, half = load(bert), load(bert, dtype="bfloat16")
    assert 1e-5 < abs(vectors_of(half) - vectors_of(whole)).max() < 0.02
    assert half.report()["weights_bytes"] < 0.6 * whole.report()["weights_bytes"]


def test_the_model_s_own_length_case_and_prompts_hold(folder):
    assert load(folder).offer.context_length == POSITIONS
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 20, "do_lower_case": True})
    prompts = {"prompts": {"query": "q: "}, "default_prompt_name": "query"}
    write_json(folder / "config_sentence_transformers.json", prompts)
    source = load(folder)
    assert source.offer.context_length == 20
    assert source.model.name.prompts == {"query": "q: ", "": "q: "}
    assert Tokenizer.from_str(source.model.identity.tokenizer).encode("CAT").tokens[1] == "cat"
    with pytest.raises(StartError, match="--context 49 is beyond the model's 48"):
        load(folder, context=49)


@pytest.mark.parametrize(
    ("config", "option", "allowed"),
    [
        ({}, False, False),
        ({}, True, True),
        ({"is_matryoshka": True}, False, True),
        ({"is_matryoshka": True, "matryoshka_dimensions": [16, 32]}, False, [16, 32]),
    ],
)
def test_vectors_may_be_cut_only_if_the_files_or_the_operator_say_so(
    folder, config, option, allowed
):
    add_to_config(folder, **config)
    assert load(folder, matryoshka=option).model.name.matryoshka == allowed


def test_a_model_s_own_code_is_not_quietly_replaced_by_that_of_transformers(folder):
    add_to_config(folder, auto_map={"AutoModel": "modeling_own.BertModel"})
    with pytest.raises(StartError, match="has its own code in place of transformers' 'bert'"):
        load(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "config", "context"),
    [("xlm-roberta", {}, POSITIONS - 1), ("t5", {"d_ff": 96, "d_kv": 16}, POSITIONS)],
)
def test_other_encoders_run_up_to_the_length_that_they_offer(tmp_path, family, config, context):
    source = load(folder := save_tiny_embedder(tmp_path, family, **config))
    pooled = unit(np.array([each.mean(0) for each in states_of(folder)]))
    np.testing.assert_allclose(vectors_of(source), pooled, atol=1e-4)
    assert source.offer.context_length == context
    assert vectors_of(source, [[5] * context]).shape == (1, WIDTH)


@pytest.mark.slow
def test_a_decoder_embeds_only_when_told_to_and_then_by_its_last_token(bert, tmp_path):
    folder = save_tiny_model(tmp_path)
    asked = [("auto", folder), ("embed", folder), ("auto", bert), ("generate", bert)]
    tasks = [task_of(WorkerSettings(task=task), files) for task, files in asked]
    assert tasks == ["generate", "embed", "embed", "generate"]
    last = [each[-1] for each in states_of(folder)]
    np.testing.assert_allclose(vectors_of(load(folder)), last, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("modules", "reason"),
    [
        ([], "its modules are Transformer;"),
        ([pooling(), ("Router", {})], "its modules are Transformer, Pooling, Router;"),
        ([pooling("median")], "its pooling, median, is not known"),
        ([pooling(), ("Dense", {"bias": True})], "2_Dense has no model.safetensors"),
        (
            [pooling(), ("Dense", {"activation_function": "own.Swish"}, {"w": torch.ones(1)})],
            "its activation, own.Swish, is not one of torch's",
        ),
    ],
)
def test_a_model_whose_vectors_would_be_wrong_is_refused(folder, modules, reason):
    save_modules(folder, *modules)
    with pytest.raises(StartError, match=reason):
        load(folder)


@pytest.mark.slow
def test_all_minilm_gives_the_vectors_of_sentence_transformers():
    source = load("sentence-transformers/all-MiniLM-L6-v2")
    tokenizer = Tokenizer.from_str(source.model.identity.tokenizer)
    vectors = vectors_of(source, [tokenizer.encode(text).ids for text in MINILM])
    np.testing.assert_allclose(vectors[:, ::48], list(MINILM.values()), atol=1e-5)
    assert (source.offer.context_length, source.model.identity.dimensions) == (256, 384)


def test_a_gguf_file_is_refused(bert, tmp_path):
    file = save_embedder_as_gguf(bert, tmp_path / "m.gguf")
    with pytest.raises(StartError, match=r"embedding model in GGUF"):
        load_pooling_model(file, WorkerSettings(model=str(file), device="cpu"))
