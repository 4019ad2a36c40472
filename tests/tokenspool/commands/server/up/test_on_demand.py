"""Models on demand, on a real `up`."""

import json
import os
import shutil

import psutil
import pytest

from benchmarks.rig import wait_for
from tests.deployment import logged, take_tokens, text_of
from tests.programs import needed
from tests.tiny_gguf import save_as_gguf
from tests.tiny_models import save_tiny_model
from tests.tokenspool.commands.server.test_models import models  # noqa: F401
from tests.tokenspool.commands.server.up.test_engine import engines_of
from tests.tokenspool.commands.server.up.test_up import client_of, interrupt, start_up

JOB = {"max_tokens": 1900, "seed": 3, "ignore_eos": True}


def states(http):
    listed = http.get("/v1/models", params={"all": "true"}).json()["data"]
    return {each["id"]: each["state"] for each in listed}


@pytest.mark.slow
def test_models_that_do_not_fit_together_are_added_swapped_kept_and_removed(
    deployment,
    tiny_model,
    tmp_path,
    models,  # noqa: F811
):
    other = save_tiny_model(tmp_path / "other", seed=1)
    options = ("--model", tiny_model, "--name", "a", "--devices", "cpu:2", "--threads", 1)
    up = start_up(deployment, *options)
    where = ("--data-dir", deployment.folder / "data")
    with client_of(up) as http:
        texts = {"a": http.run("once", **JOB)["text"]}
        added = models("add", other, "--name", "b", "--memory-fraction", 1, *where)
        assert (added[0], states(http)) == (0, {"a": "unloaded", "b": "loaded"})
        texts["b"] = http.run("once", model="b", **JOB)["text"]
        assert texts["a"] != texts["b"]

        # A job that names no model still means the first, and says what it waits for.
        waiting = http.job(http.submit("once", **JOB))
        assert waiting["waiting_reason"]["code"] == "model_loading"
        assert http.result(waiting["id"])["text"] == texts["a"]

        # With jobs for ever, a model gives way in the middle of some.
        ids = []

        def swapped():
            if http.get("/v1/models/a").json()["queued"] < 4:
                ids.extend(http.submit("once", model="a", **JOB) for _ in range(4))
            return http.job(rival)["finished_at"]

        ids.append(http.submit("once", model="a", **JOB))
        rival = http.submit("once", model="b", **JOB)
        wait_for(swapped, 240, "the turn of b")
        jobs = list(map(http.result, ids))
        assert {job["text"] for job in jobs} == {texts["a"]}
        assert (max(job["attempts"] for job in jobs), http.job(rival)["text"]) == (2, texts["b"])

        with http.follow(http.submit("once", **JOB)) as events:
            seen, [worker] = take_tokens(events, 3), http.workers()
            assert http.post("/v1/models/a/unload").status_code == 200
            assert not psutil.pid_exists(worker["pid"])
            assert text_of(seen + logged(events)) == texts["a"]

        status, _, said = models("add", tmp_path, "--url", http.url)
        assert (status, "--model-dir" in said, len(states(http))) == (2, True, 2)
    interrupt(up)

    up.command += ["--keep-alive", "0"]
    up.start()
    with client_of(up) as http:
        wait_for(lambda: states(http) == {"a": "unloaded", "b": "unloaded"})
        assert http.get("/ready").json()["models"] == ["a", "b"]
        assert http.run("once", model="b", **JOB)["text"] == texts["b"]
        wait_for(lambda: not http.workers())

        shutil.move(other, tmp_path / "aside")
        error = http.run("once", model="b")["error"]
        assert (error["code"], str(other) in error["message"]) == ("model_failed", True)
        assert http.run("once", **JOB)["text"] == texts["a"]
        shutil.move(tmp_path / "aside", other)
        assert models("load", "b", *where)[0] == 0
        assert json.loads(models("remove", "b", "--json", "--url", http.url)[1])["deleted"]
        assert list(states(http)) == ["a"]
    interrupt(up)


@pytest.mark.slow
def test_three_models_share_two_gpus_on_an_outside_engine(deployment, tiny_model, tmp_path):
    """The GPUs are only nvidia-smi's word, so each engine computes on the CPU."""
    (smi := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, A, 8192\n1, B, 8192'\n")
    smi.chmod(0o755)
    (tmp_path / "llama-server").symlink_to(needed("llama-server"))
    file = save_as_gguf(tiny_model, tmp_path / "tiny.gguf")
    table = f'[[model]]\nmodel = "{file}"\nmemory_fraction = 0.6\ncontext = 256\n'
    (config := tmp_path / "m.toml").write_text("".join(f'{table}name = "{n}"\n' for n in "abc"))
    options = ("--config", config, "--engine", "llama-server", "--threads", 1, "--concurrency", 2)
    up = start_up(deployment, *options, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    with client_of(up) as http:
        jobs = [http.run("once", model=name, max_tokens=8, temperature=0) for name in "abc"]
        assert {(job["status"], job["text"]) for job in jobs} == {("completed", jobs[0]["text"])}
        wait_for(lambda: list(states(http).values()) == ["unloaded", "loaded", "loaded"])
        assert sorted(e.environ()["CUDA_VISIBLE_DEVICES"] for e in engines_of(up)) == ["0", "1"]
    interrupt(up)
