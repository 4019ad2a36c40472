import shutil

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModel, AutoModelForSequenceClassification

from tests.tiny_embedders import (
    POSITIONS,
    WIDTH,
    add_to_config,
    pooling,
    save_modules,
    save_tiny_embedder,
    save_tiny_reranker,
    write_json,
)
from tests.workers.pooling.rig import load, vectors_of
from tokenspool.errors import StartError
from tokenspool.tasks.jobs.spec import Pair

# They share one step, so all but the first are padded.
PAIRS = [
    Pair([2, *range(10, 10 + query), 3, *range(30, 30 + document), 3], query + 2)
    for query, document in ((2, 9), (5, 3), (1, 0))
]
IDENTITY = "torch.nn.modules.linear.Identity"
# What the CrossEncoder of sentence-transformers 6.3.0 gives.
QUERY = "How many people live in Oslo?"
MINILM = {
    "About 700,000 people have their home in Oslo.": 9.39191,
    "A ferry crosses the fjord.": -11.28504,
}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_tiny_reranker(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def folder(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "model")


def outputs_of(folder, kind=AutoModelForSequenceClassification, has_types=True):
    """Each pair's first output from transformers, alone and with no padding."""
    model, outputs = kind.from_pretrained(folder).requires_grad_(False), []
    for pair in PAIRS:
        types = {"token_type_ids": (torch.arange(len(pair)) >= pair.split).long()[None]}
        outputs.append(model(torch.tensor([pair]), **types if has_types else {})[0][0, :1])
    return torch.stack(outputs)


@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_a_score_is_the_sigmoid_of_transformers_logit_with_any_kernels(bert, kernels):
    source = load(bert, kernels=kernels)
    np.testing.assert_allclose(vectors_of(source, PAIRS), outputs_of(bert).sigmoid(), atol=1e-5)
    assert (source.model.identity.task, source.offer.context_length) == ("rerank", POSITIONS)
    assert source.report()["kernels"].startswith("native" if kernels == "auto" else "plain")


def test_the_model_s_own_activation_holds_wherever_it_is_named_and_counts_in_the_identity(folder):
    logits, queue = outputs_of(folder), load(folder).model.queue
    add_to_config(folder, sbert_ce_default_activation_function=IDENTITY)
    np.testing.assert_allclose(vectors_of(load(folder), PAIRS), logits, atol=1e-5)
    add_to_config(folder, sentence_transformers={"activation_fn": "torch.nn.Tanh"})
    np.testing.assert_allclose(vectors_of(load(folder), PAIRS), logits.tanh(), atol=1e-5)
    save_modules(folder)
    named = {"model_type": "CrossEncoder", "activation_fn": "torch.nn.Softplus"}
    write_json(folder / "config_sentence_transformers.json", named)
    source = load(folder)
    np.testing.assert_allclose(vectors_of(source, PAIRS), logits.exp().log1p(), atol=1e-5)
    assert source.model.queue != queue


def test_a_reranker_may_score_by_a_pooling_and_modules_if_they_give_one_number(tmp_path):
    folder = save_tiny_embedder(tmp_path)
    write_json(folder / "config_sentence_transformers.json", {"model_type": "CrossEncoder"})
    with pytest.raises(StartError, match=f"it gives {WIDTH} scores"):
        load(folder)
    weight = torch.linspace(-0.2, 0.2, WIDTH)[None]
    dense = {"activation_function": IDENTITY, "module_output_name": "scores"}
    save_modules(folder, pooling("cls"), ("Dense", dense, {"linear.weight": weight}))
    right = (outputs_of(folder, AutoModel, has_types=False)[:, 0] @ weight.T).sigmoid()
    np.testing.assert_allclose(vectors_of(load(folder), PAIRS), right, atol=1e-5)


def test_a_reranker_that_needs_a_chat_template_is_refused(folder):
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(StartError, match="through a chat template"):
        load(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("xlm-roberta", {"type_vocab_size": 1}),
        ("deberta-v2", {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
        (
            "modernbert",
            {"bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3},
        ),
        ("qwen3", {"num_key_value_heads": 2, "head_dim": 32, "pad_token_id": None}),
    ],
)
def test_other_families_score_as_in_transformers_up_to_the_length_that_they_offer(
    tmp_path, family, config
):
    source = load(folder := save_tiny_reranker(tmp_path, family, has_types=False, **config))
    right = outputs_of(folder, has_types=False).sigmoid()
    np.testing.assert_allclose(vectors_of(source, PAIRS), right, atol=1e-4)
    assert vectors_of(source, [Pair([5] * source.offer.context_length, 3)]).shape == (1, 1)


@pytest.mark.slow
def test_ms_marco_minilm_gives_the_scores_of_sentence_transformers():
    source = load("cross-encoder/ms-marco-MiniLM-L6-v2")
    tokenizer = Tokenizer.from_str(source.model.identity.tokenizer)
    encoded = [tokenizer.encode(QUERY, document) for document in MINILM]
    scores = vectors_of(source, [Pair(each.ids, each.type_ids.index(1)) for each in encoded])
    np.testing.assert_allclose(scores[:, 0], list(MINILM.values()), atol=1e-4)
    assert source.offer.context_length == 512
