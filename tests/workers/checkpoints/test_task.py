import gguf
import numpy
import pytest
from transformers import AutoConfig

from tests.tiny_embedders import pooling, save_modules, write_json
from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers.checkpoints.files import find_model
from tokenspool.workers.checkpoints.task import embeds
from tokenspool.workers.engine.loading.errors import UnsupportedModelError
from tokenspool.workers.engine.loading.loader import open_checkpoint


def assert_refused(files, words, tasks=("auto", "embed", "generate")):
    for task in tasks:
        with pytest.raises(StartError, match=f"it is a {words}.*not served yet"):
            embeds(WorkerSettings(task=task), files)


def save_config(folder, family, architecture, labels=1):
    config = AutoConfig.for_model(family, architectures=[architecture], num_labels=labels)
    config.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "architecture", "labels", "words"),
    [
        ("bert", "BertForSequenceClassification", 1, "reranker"),
        ("qwen2", "Qwen2ForSequenceClassification", 1, "reranker"),
        ("distilbert", "DistilBertForSequenceClassification", 2, "classifier"),
        ("bert", "BertForTokenClassification", 9, "classifier"),
        ("roberta", "RobertaForQuestionAnswering", 2, "classifier"),
    ],
)
def test_a_head_that_scores_or_labels_is_refused_whatever_the_task(
    tmp_path, family, architecture, labels, words
):
    assert_refused(save_config(tmp_path, family, architecture, labels), words)
    with pytest.raises(UnsupportedModelError, match=f"it is a {words}"):
        open_checkpoint(tmp_path)  # as `plan` and --draft-model do


def test_the_files_of_sentence_transformers_say_more_than_the_architecture(tmp_path):
    save_modules(save_config(tmp_path, "bert", "BertForSequenceClassification"), pooling())
    assert embeds(WorkerSettings(), tmp_path)
    save_config(tmp_path, "qwen3", "Qwen3ForCausalLM")
    write_json(tmp_path / "config_sentence_transformers.json", {"model_type": "CrossEncoder"})
    assert_refused(tmp_path, "reranker", ["auto", "embed"])
    assert not embeds(WorkerSettings(task="generate"), tmp_path)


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


@pytest.mark.slow
def test_a_real_cross_encoder_is_refused_as_a_reranker():
    assert_refused(find_model("cross-encoder/ms-marco-MiniLM-L6-v2"), "reranker")
