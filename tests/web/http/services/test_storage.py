import logging
from types import SimpleNamespace

import fakeredis
import pytest

from tests.store_bench import Bench
from tokenspool.errors import StartError
from tokenspool.tasks.batches.files import Upload
from tokenspool.tasks.config.settings import ApiSettings
from tokenspool.tasks.errors import DiskLowError
from tokenspool.tasks.redis.client import RedisClient
from tokenspool.web.http.services.storage import StorageWatch


def test_new_work_is_refused_before_the_disk_is_full_and_accepted_work_ends(
    tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.INFO)
    fake = fakeredis.FakeRedis(server=fakeredis.FakeServer(), decode_responses=True, protocol=2)
    bench, disk = Bench(RedisClient(fake.connection_pool, lease=600)), SimpleNamespace(free=301e6)
    monkeypatch.setattr("shutil.disk_usage", lambda folder: disk)
    monkeypatch.setattr(bench.redis, "info", lambda: {"used_memory": 200e6})
    monkeypatch.setattr("tokenspool.web.http.services.storage.DISK_LOW_MS", 10**7)
    watch = StorageWatch(bench.redis, ApiSettings(redis_disk=str(tmp_path), disk_reserve=10**8))
    watch.look()
    job_id = bench.submit()

    disk.free = 299e6
    watch.look()
    watch.look()
    with pytest.raises(DiskLowError):
        bench.submit()
    (upload := Upload(bench.redis, "")).write(b"x")
    with pytest.raises(DiskLowError):
        upload.finish("name", "batch", 60)
    bench.append(bench.claim(), 0, [7], finish_reason="stop")
    assert bench.token_ids(job_id) == [7]

    disk.free = 301e6
    watch.look()
    assert bench.submit()
    assert [each.message for each in caplog.records if each.name == StorageWatch.__module__] == [
        f"New jobs are refused: Redis's disk is nearly full: {tmp_path} has 299MB free, and needs"
        " 300MB (--disk-reserve, and Redis's size)",
        "New jobs are accepted again",
    ]


def test_a_disk_that_is_not_there_is_named_at_start(tmp_path):
    with pytest.raises(StartError, match=r"--redis-disk .* is not a folder"):
        ApiSettings(redis_disk=str(tmp_path / "none"))
