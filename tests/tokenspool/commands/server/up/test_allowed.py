import getpass
import json

import pytest

from tokenspool.commands.server.up.allowed import check_source, vouch_for
from tokenspool.commands.server.up.config import ModelList
from tokenspool.commands.server.up.devices import ModelPlan
from tokenspool.commands.server.up.preparation import _check_indexes, _check_sources
from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.models.options import ModelOptionError


@pytest.fixture
def allowed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("models/good", "private/model"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "models/link").symlink_to(tmp_path / "private/model")
    return [tmp_path / "models"]


def test_only_the_hub_and_the_allowed_folders_are_read(allowed):
    for source in ("org/model", "org/model:Q4_K_M", "gpt2", "models/good", f"{allowed[0]}/good"):
        check_source(source, allowed)
    # The first looks like a name on the hub.
    for source in ("private/model", "models/../private/model", "models/link", "./absent", "~/x"):
        with pytest.raises(StartError, match=r"--model-dir.*without --url or TOKENSPOOL_URL"):
            check_source(source, allowed)


def test_neither_a_draft_model_nor_an_adapter_nor_its_base_leads_elsewhere(allowed, tmp_path):
    (adapter := tmp_path / "models/tuned").mkdir()
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["q_proj"]}
    config["base_model_name_or_path"] = "../../private/model"
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    for options in (
        {"model": "models/good", "draft_model": "private/model"},
        {"model": "models/good", "adapter": ("a=private/model",)},
        {"model": "models/tuned"},
    ):
        with pytest.raises(StartError, match=r"private/model is neither"):
            _check_sources(WorkerSettings(**options), allowed)


def test_an_added_model_gets_an_engine_s_arguments_only_from_the_operator(allowed, tmp_path):
    own = WorkerSettings(engine="vllm", engine_args="--trust-remote-code", context=99, threads=3)
    models = ModelList([], ModelPlan(own, "cpu"), tmp_path, allowed)
    plan, folders = models.plan_for('{"model": "org/m"}')
    assert (plan.settings, folders) == (WorkerSettings(model="org/m", threads=3), allowed)

    stored = '{"engine_args": "--trust-remote-code", "model": "org/m"}'
    with pytest.raises(ModelOptionError, match="for the server's operator"):
        models.plan_for(stored)
    vouch_for(stored, tmp_path)
    plan, folders = models.plan_for(stored)
    assert (plan.settings.engine_args, folders) == ("--trust-remote-code", None)


def test_a_home_folder_is_not_taken_for_a_folder_in_the_current_one(allowed, tmp_path):
    for source in ("~", f"~{getpass.getuser()}/model"):
        with pytest.raises(StartError, match="--model-dir"):
            check_source(source, [tmp_path])


def test_an_index_of_weights_leads_nowhere_else(allowed, tmp_path):
    (allowed[0] / "good/config.json").write_text("{}")

    def check(shard):
        index = json.dumps({"weight_map": {"w": shard}})
        (allowed[0] / "good/model.safetensors.index.json").write_text(index)
        _check_indexes(WorkerSettings(model="models/../models/good"))

    check("model-1.safetensors")
    for folder in ("../../private/model", tmp_path / "private/model"):
        with pytest.raises(StartError, match="outside its folder"):
            check(f"{folder}/model.safetensors")
