import gguf
import numpy
import pytest
from transformers import AutoConfig

from tests.tiny_embedders import pooling, save_modules, write_json
from tokenspool.commands.server.up.engine import check_engine
from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers.checkpoints.task import task_of
from tokenspool.workers.engine.loading.errors import UnsupportedModelError
from tokenspool.workers.engine.loading.loader import open_checkpoint


def assert_refused(files, words, tasks=("auto", "embed", "generate", "rerank")):
    for task in tasks:
        with pytest.raises(StartError, match=f"it is a {words}"):
            task_of(WorkerSettings(task=task), files)


def save_config(folder, family, architecture, labels=1):
    config = AutoConfig.for_model(family, architectures=[architecture], num_labels=labels)
    config.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "architecture", "labels", "words"),
    [
        ("qwen3", "JinaForRanking", 1, "reranker whose JinaForRanking needs its own code"),
        ("distilbert", "DistilBertForSequenceClassification", 2, "classifier"),
        ("bert", "BertForTokenClassification", 9, "classifier"),
        ("roberta", "RobertaForQuestionAnswering", 2, "classifier"),
    ],
)
def test_a_head_that_no_task_has_is_refused_whatever_the_task(
    tmp_path, family, architecture, labels, words
):
    assert_refused(save_config(tmp_path, family, architecture, labels), words)
    with pytest.raises(UnsupportedModelError, match=f"it is a {words}"):
        open_checkpoint(tmp_path)  # as `plan` and --draft-model do


def test_a_cross_encoder_reranks_and_only_that_and_only_on_the_built_in_engine(tmp_path):
    save_config(tmp_path, "bert", "BertForSequenceClassification")
    assert {task_of(WorkerSettings(task=task), tmp_path) for task in ("auto", "rerank")} == {
        "rerank"
    }
    assert_refused(tmp_path, "reranker, and cannot", ["embed", "generate"])
    with pytest.raises(UnsupportedModelError, match="it is a reranker"):
        open_checkpoint(tmp_path)
    with pytest.raises(StartError, match="only the built-in engine reranks"):
        check_engine(WorkerSettings(model=str(tmp_path), engine="vllm"))


def test_no_other_model_is_made_to_rerank(tmp_path):
    with pytest.raises(StartError, match="--task rerank needs a cross-encoder"):
        task_of(WorkerSettings(task="rerank"), save_config(tmp_path, "bert", "BertModel"))


def test_the_files_of_sentence_transformers_say_more_than_the_architecture(tmp_path):
    save_modules(save_config(tmp_path, "bert", "BertForSequenceClassification"), pooling())
    assert task_of(WorkerSettings(), tmp_path) == "embed"
    save_config(tmp_path, "qwen3", "Qwen3ForCausalLM")
    write_json(tmp_path / "config_sentence_transformers.json", {"model_type": "CrossEncoder"})
    assert task_of(WorkerSettings(), tmp_path) == "rerank"
    assert task_of(WorkerSettings(task="generate"), tmp_path) == "generate"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda writer: writer.add_pooling_type(gguf.PoolingType.RANK), "reranker"),
        (lambda writer: None, "reranker"),
        (lambda writer: writer.add_classifier_output_labels(["sad", "glad"]), "classifier"),
    ],
)
def test_a_gguf_file_with_such_a_head_is_refused(tmp_path, change, words):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "bert")
    change(writer)
    writer.add_tensor("cls.output.weight", numpy.zeros(8, "float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert_refused(tmp_path / "m.gguf", words)
