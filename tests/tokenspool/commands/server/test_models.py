"""`tokenspool models`, on a Redis and through an API."""

import json

import pytest

from tests.store_bench import Bench, model_of
from tokenspool.cli import main
from tokenspool.commands.server.up.storage import own_redis
from tokenspool.tasks.start import connect


@pytest.fixture
def models(capsysbinary, monkeypatch):
    def run(*arguments, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        status = main(["models", *map(str, arguments)])
        out, err = capsysbinary.readouterr()
        return status, out.decode(), err.decode()

    for name in ("URL", "REDIS_URL", "API_KEY", "DATA_DIR"):
        monkeypatch.delenv(f"TOKENSPOOL_{name}", raising=False)
    return run


@pytest.mark.parametrize("way", ["--redis-url", "--url"])
def test_an_admin_lists_chooses_and_removes(deployment, models, way):
    deployment.redis()
    redis = connect(deployment.redis_url, lease=600)
    live, idle = Bench(redis, model_of("org/live")), Bench(redis, model_of("org/idle\x1b"))
    live.beat()
    job_id = idle.submit()
    where = (way, deployment.api().url if way == "--url" else deployment.redis_url)

    status, table, _ = models(*where)
    assert (status, [line.split()[:4] for line in table.splitlines()]) == (
        0,
        [
            ["NAME", "DEFAULT", "WORKERS", "CONTEXT"],
            ["org/live", "yes", "1", "1,000"],
            ["org/idle\\x1b", "0", "1,000", "1"],
        ],
    )
    assert "has no worker now" in models("default", "idle\x1b", *where)[2]
    listed = json.loads(models(*where, "list", "--json")[1])["data"]
    assert [each["default"] for each in listed] == [False, True]
    assert models("default", "--unset", *where)[1] == "org/live\n"

    for name, cause in [("live", "Stop its workers"), ("other", "not served here")]:
        status, _, said = models("remove", name, *where)
        assert (status, cause in said) == (2, True)
    assert json.loads(models("remove", "idle\x1b", "--json", *where)[1])["failed_jobs"] == 1
    assert idle.store.get(job_id).error["code"] == "model_removed"


def test_the_folder_of_a_stopped_up_is_used_and_the_command_line_beats_a_variable(
    deployment, models
):
    with own_redis(deployment.folder / "redis") as own:
        Bench(connect(own.url), model_of("kept"))
    unused = "http://127.0.0.1:1"
    status, table, said = models("list", "--data-dir", deployment.folder, TOKENSPOOL_URL=unused)
    assert (status, "kept" in table, "is not running" in said) == (0, True, True)
    assert "two servers" in models("list", "--data-dir", deployment.folder, "--url", unused)[2]
    assert "no `tokenspool up` runs" in models("--data-dir", deployment.folder / "other")[2]
