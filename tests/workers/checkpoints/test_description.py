import shutil

import pytest

from tests.tiny_models import EOS_ID, save_tiny_model
from tokenspool.errors import StartError
from tokenspool.tasks.models.model import Offer
from tokenspool.web.http.request.fields import Sampling
from tokenspool.web.http.services.models import ServedModel
from tokenspool.web.submit.specs import make_spec
from tokenspool.workers.checkpoints.description import describe_model
from tokenspool.workers.checkpoints.files import fetch_weights, find_config
from tokenspool.workers.outside.engines.llama_server import LlamaServer


def served(folder):
    model = describe_model(folder, "tiny", 300)
    return ServedModel(model.queue, model, 2048)


def test_a_model_s_queue_follows_the_weights_and_not_the_folder(tiny_model, tmp_path):
    assert served(shutil.copytree(tiny_model, tmp_path / "copy")).queue == served(tiny_model).queue
    assert served(save_tiny_model(tmp_path / "retrained", seed=1)).queue != served(tiny_model).queue


def test_generation_config_gives_every_eos_and_defaults_that_a_request_overrides(tmp_path):
    generation = {"eos_token_id": [7, 9], "do_sample": True, "temperature": 0.6, "top_k": 20}
    model = served(save_tiny_model(tmp_path, generation=generation))
    assert model.identity.eos_ids == [EOS_ID, 7, 9]
    specs = [
        make_spec(model, [1], asked) for asked in (Sampling(), Sampling(temperature=0.0, top_k=-1))
    ]
    assert [(spec.temperature, spec.top_k) for spec in specs] == [(0.6, 20), (0.0, 0)]


def test_a_request_s_penalty_takes_the_place_of_the_model_s(tmp_path):
    model = served(save_tiny_model(tmp_path, generation={"repetition_penalty": 1.05}))
    model.offers = [Offer(2048, "llama-server", LlamaServer.abilities)]

    def repetition(**asked):
        return make_spec(model, [1], Sampling(**asked)).repetition_penalty

    assert repetition() == repetition(presence_penalty=0.0, frequency_penalty=0.0) == 1.05
    assert repetition(frequency_penalty=0.5) == 1


def test_a_model_that_does_not_sample_is_greedy_by_default(tmp_path):
    model = served(save_tiny_model(tmp_path, generation={"do_sample": False, "temperature": 0.6}))
    assert make_spec(model, [1], Sampling()).temperature == 0


@pytest.mark.parametrize(
    ("missing", "cause"),
    [
        ("config.json", "no config.json"),
        ("*.safetensors", "no weights"),
        ("tokenizer*", "tokenizer"),
    ],
)
def test_a_folder_that_lacks_a_part_is_refused_by_its_name(tiny_model, tmp_path, missing, cause):
    folder = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns(missing))

    def open_model():
        fetch_weights(str(folder), find_config(str(folder)))
        served(folder)

    with pytest.raises(StartError, match=cause):
        open_model()
