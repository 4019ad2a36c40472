"""A worker's checks of itself. Their time is what the heartbeat gives them."""

from types import SimpleNamespace

import pytest

from tokenspool.errors import StartError
from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.redis.address import RedisAddress
from tokenspool.tasks.redis.client import RedisClient
from tokenspool.workers.serving.readiness import WorkerReadiness


def test_appends_that_keep_failing_make_a_worker_unready_and_in_the_end_give_up(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("tokenspool.workers.serving.readiness.MAX_RETRY_SECONDS", 3600)
    redis = RedisClient.to(RedisAddress.parse(f"unix://{tmp_path}/none"))
    reports = []
    readiness = WorkerReadiness(redis, lambda: None, SimpleNamespace(report=reports.append))
    readiness.look(3600)
    with pytest.raises(RedisAwayError):
        redis.run("jobs/append")
    readiness.look(9), readiness.look(1)
    assert [each and each.cause for each in reports] == [None, None, "its writes to Redis fail"]
    assert not readiness.is_ready
    with pytest.raises(StartError, match="failed for 60 s: cannot reach Redis"):
        readiness.look(50)
