"""The Redis that `up` brings: its memory limit, and a data folder after a power cut."""

import contextlib
import subprocess

import pytest
import redis

from tokenspool.commands.server.up import storage
from tokenspool.errors import StartError

pytestmark = pytest.mark.usefixtures("redis_program")


@contextlib.contextmanager
def opened(folder, memory=None):
    with storage.own_redis(folder / "redis", memory) as own, redis.from_url(own.url) as client:
        yield client


@pytest.fixture
def aof(tmp_path):
    """An AOF that ends with two transactions, as scripts write them."""
    with opened(tmp_path) as client:
        for name in ("first", "last"):
            client.pipeline().set(name, b"\0" * 100).set(f"{name} too", "x" * 100).execute()
    [file] = (tmp_path / "redis/appendonlydir").glob("*.incr.aof")
    return file


@pytest.mark.parametrize(("lost", "zeros", "kept"), [(0, 2**20 + 1, 2), (50, 50, 0), (50, 4096, 0)])
def test_zeros_at_the_end_are_cut_off(tmp_path, aof, lost, zeros, kept):
    sound = aof.read_bytes()
    aof.write_bytes(sound[: len(sound) - lost] + bytes(zeros))
    with opened(tmp_path) as client:
        assert (client.exists("first", "first too"), client.exists("last", "last too")) == (2, kept)


def test_other_damage_is_refused_with_a_command_that_mends_it(tmp_path, aof):
    sound = aof.read_bytes()
    at = sound.rindex(b"*3")
    aof.write_bytes(sound[:at] + bytes(20) + sound[at + 20 :])
    with pytest.raises(StartError, match="damaged at byte") as refusal, opened(tmp_path):
        pass
    subprocess.run(str(refusal.value).rpartition(": ")[2], shell=True, check=True)
    with opened(tmp_path) as client:
        assert (client.exists("first"), client.exists("last")) == (1, 0)


@pytest.mark.parametrize(
    ("host", "given", "limit"), [(4e9, None, 1e9), (500e9, None, 8e9), (4e9, 10**8, 1e8)]
)
def test_it_has_a_memory_limit(tmp_path, monkeypatch, host, given, limit):
    monkeypatch.setattr(storage, "memory_limit", lambda: int(host))
    with opened(tmp_path, given) as client:
        assert client.info()["maxmemory"] == limit


def test_it_syncs_each_write_and_closes_a_copied_folder_to_others(tmp_path):
    (tmp_path / "redis").mkdir(0o755)
    with opened(tmp_path) as client:
        assert client.config_get("appendfsync") == {"appendfsync": "always"}
        assert (tmp_path / "redis").stat().st_mode & 0o077 == 0
