"""Models whose files a release read into another identity than we do."""

import shutil
from dataclasses import replace

import pytest

from tests.store_bench import Bench
from tests.upgrade.installations import ADMIN_KEY, SLOTS, WholeUp, client_with, token_ids
from tokenspool.tasks.conversions.format2 import INHERITED, adopt_jobs
from tokenspool.tasks.models.model import Model
from tokenspool.tasks.start import connect


def add_copy(folder):
    shutil.copy(folder / "model.safetensors", folder / "consolidated.safetensors")


@pytest.mark.parametrize(
    ("inherited", "weights", "has_copy", "moved"),
    [(True, "1", False, 1), (True, "2", True, 1), (True, "2", False, 0), (False, "1", False, 0)],
)
def test_only_an_earlier_release_s_jobs_for_the_same_weights_are_adopted(
    deployment, tmp_path, inherited, weights, has_copy, moved
):
    former = Bench(connect(deployment.redis().url))
    job_id = former.submit()
    if inherited:
        former.redis.call("SADD", INHERITED, former.model.queue)
    if has_copy:
        (tmp_path / "consolidated.safetensors").touch()
    identity = replace(former.model.identity, eos_ids=[77], weights=weights)
    ours = Bench(former.redis, Model(former.model.name, identity))
    assert adopt_jobs(ours.redis, ours.model, str(tmp_path)) == moved
    assert (ours if moved else former).claim().job_id == job_id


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
