"""Models whose files a release read into another identity than we do."""

import json
import shutil

import pytest
from tokenspool.workers.sources import format1
from tokenspool.workers.sources.format1 import keep_former_identity

from tests.store_bench import Bench
from tests.tiny_models import EOS_ID, save_tiny_model
from tests.upgrade.installations import ADMIN_KEY, SLOTS, WholeUp, client_with, token_ids
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers.checkpoints.description import describe_model
from tokenspool.workers.checkpoints.files import digest_files


def add_copy(folder):
    shutil.copy(folder / "model.safetensors", folder / "consolidated.safetensors")


def move_eos_to_text_config(folder):
    (folder / "generation_config.json").unlink()
    config = json.loads((folder / "config.json").read_text())
    inner = {"eos_token_id": [config.pop("eos_token_id"), 77]}
    (folder / "config.json").write_text(json.dumps(config | {"text_config": inner}))


def publish_card(store, folder, model, revision=None):
    files = [folder / "config.json", *sorted(folder.glob("*.safetensors"))]
    facts = {"name": "model", "revision": revision or digest_files(files), "eos_ids": [EOS_ID]}
    facts |= {"context_length": 1000, "vocabulary_size": 300, "chat_template": None}
    facts |= {"special_tokens": {}, "defaults": {}}
    store.old("publish", "A", "model", json.dumps(facts), model.identity.tokenizer)


def started(store, folder, model):
    return keep_former_identity(model, WorkerSettings(model=str(folder)), store.redis)


@pytest.mark.parametrize("seconds_without_a_worker", [0, 12])
@pytest.mark.parametrize("change", [add_copy, move_eos_to_text_config])
def test_a_new_worker_takes_the_jobs_of_the_former_identity(
    both, tmp_path, change, seconds_without_a_worker
):
    change(save_tiny_model(tmp_path))
    model = describe_model(tmp_path, "model", 300)
    publish_card(both, tmp_path, model)
    [job_id] = both.submit_old("A", 10)
    both.run(seconds_without_a_worker)
    bench = Bench(both.redis, started(both, tmp_path, model))
    assert bench.model.queue != model.queue
    assert bench.claim().job_id == job_id
    assert started(both, tmp_path, model) == bench.model


def test_other_weights_are_not_taken_for_the_former_identity(both, tmp_path):
    add_copy(save_tiny_model(tmp_path))
    model = describe_model(tmp_path, "model", 300)
    publish_card(both, tmp_path, model, revision="other")
    assert started(both, tmp_path, model) == model


@pytest.mark.parametrize("has_copy", [False, True])
def test_hashing_again_takes_both_a_copy_and_another_identity(
    both, tmp_path, monkeypatch, has_copy
):
    model = describe_model(save_tiny_model(tmp_path), "model", 300)
    Bench(both.redis, model)
    if has_copy:
        add_copy(tmp_path)
    else:
        publish_card(both, tmp_path, model, revision="other")
    monkeypatch.setattr(format1, "digest_files", lambda _: pytest.fail("hashed again"))
    assert started(both, tmp_path, model) == model


@pytest.mark.slow
def test_jobs_that_a_release_left_for_a_folder_with_a_copy_run(
    mixed, old, new, long_model, tmp_path
):
    add_copy(folder := shutil.copytree(long_model, tmp_path / "model"))
    body = {"prompt": "once", "max_tokens": 20, "seed": 5, "ignore_eos": True}
    up = WholeUp(mixed, folder)
    up.start(old)
    http = client_with(mixed, up.api, ADMIN_KEY)
    expected = token_ids(http.events(http.submit(**body)))
    gates = [http.submit(**body | {"max_tokens": up.endless_tokens}) for _ in range(SLOTS)]
    for job_id in gates:
        http.until_tokens(job_id, 3)
    waiting = http.submit(**body)
    up.terminate()
    up.start(new)
    http = client_with(mixed, up.api, ADMIN_KEY)
    for job_id in gates:
        http.cancel(job_id)
    assert token_ids(http.events(waiting)) == expected
