"""Where a worker drafts, and what it asks of a draft model."""

import pytest

from tests.tiny_gguf import save_as_gguf
from tests.tiny_models import save_tiny_model, sentencepiece_tokenizer
from tests.workers.engine.test_source_start import _no_collection, generate, start  # noqa: F401
from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings


def test_a_draft_model_changes_no_token_and_no_identity_and_its_memory_counts(tiny_model, tmp_path):
    small = save_tiny_model(tmp_path, num_hidden_layers=1, vocab_size=400)
    plain = start(tiny_model, speculate="off", draft_model="/never/looked/for")
    drafting = start(tiny_model, draft_model=str(small))
    assert generate(drafting) == generate(plain)
    assert drafting.model == plain.model
    before, after = plain.report(), drafting.report()
    assert (before["speculate"], before["draft_model"]) == ("off", None)
    assert (after["speculate"], after["draft_model"]) == ("lookup", str(small))
    assert after["exact"]
    assert "draft_tokens" in after.keys() - before.keys()
    assert after["kv_bytes"] == before["kv_bytes"] * 3 // 2
    own_weights = (small / "model.safetensors").stat().st_size
    assert after["weights_bytes"] - before["weights_bytes"] == pytest.approx(own_weights, rel=0.02)


def test_a_draft_model_may_be_a_gguf_file(tiny_model, tmp_path):
    file = save_as_gguf(save_tiny_model(tmp_path), tmp_path / "small.gguf", lambda name: "Q8_0")
    source = start(tiny_model, draft_model=str(file))
    assert generate(source) == generate(start(tiny_model, speculate="off"))
    assert source.report()["draft_tokens_accepted"]


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_model, tmp_path):
    other = save_tiny_model(tmp_path, tokenizer=sentencepiece_tokenizer())
    with pytest.raises(StartError, match=r"another vocabulary .* token 3 is '<0x00>' there"):
        start(tiny_model, draft_model=str(other))


def test_a_draft_model_that_is_not_there_is_named_as_the_cause(tiny_model, tmp_path):
    with pytest.raises(StartError, match=r"^--draft-model: the folder .* has no config"):
        start(tiny_model, draft_model=str(tmp_path))


def test_kernels_whose_logits_depend_on_the_batch_do_not_draft(tiny_model, caplog):
    report = start(tiny_model, kernels="plain", draft_model="small").report()
    assert (report["exact"], report["speculate"]) == (False, "off")
    assert "--draft-model small is not loaded: drafts need an exact worker" in caplog.text


def test_an_outside_engine_refuses_a_draft_model():
    with pytest.raises(StartError, match="give vllm its own option"):
        WorkerSettings(engine="vllm", draft_model="small")
