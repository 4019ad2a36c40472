"""Which Redis opens a data folder."""

import pytest

from tokenspool.commands.server.up import redis_program as choosing
from tokenspool.commands.server.up.storage import own_redis
from tokenspool.errors import StartError

SAID = {
    "debian/redis-server": "Redis server v=7.0.15 sha=0",
    "alias/redis-server": "Valkey server v=99.0.0 sha=0",
    "newer/redis-server": "Redis server v=98.1.2 sha=0",
}


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    """It puts only these programs where they are looked for. They can say their version."""

    def put(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(f"#!/bin/sh\necho '{SAID[name]}'\n")
            (tmp_path / name).chmod(0o755)
        monkeypatch.setattr(choosing, "search_path", lambda: [(tmp_path / n).parent for n in names])

    def unreachable(package, constraint):
        raise StartError(f"{package}{constraint} could not be installed")

    monkeypatch.setattr(choosing, "install", unreachable)
    return put


@pytest.mark.parametrize("has_record", [True, False])
def test_an_older_server_is_passed_over_and_alone_it_is_refused(
    redis_program, tmp_path, request, has_record
):
    with own_redis(folder := tmp_path / "redis"):
        pass
    (folder / choosing.RECORD).write_text("redis-server 8.8")
    if not has_record:
        (folder / choosing.RECORD).unlink()
        [snapshot] = folder.glob("appendonlydir/*.rdb")
        assert choosing.SNAPSHOT_WRITER.search(snapshot.read_bytes())
        snapshot.write_bytes(b"REDIS0013\xfa\tredis-ver\x058.8.0")
    on_path = request.getfixturevalue("on_path")
    on_path("debian/redis-server", "alias/redis-server")
    with pytest.raises(StartError, match=r"redis-server 8.8 wrote .* redis-server>=8.8 could not"):
        choosing.server_for(folder)
    on_path(*SAID)
    assert choosing.server_for(folder) == str(tmp_path / "newer/redis-server")
    assert (folder / choosing.RECORD).read_text() == "redis-server 98.1\n"


def test_a_new_folder_takes_the_first_server_and_with_none_it_is_refused(tmp_path, on_path):
    on_path()
    with pytest.raises(StartError, match=r"redis-server 7.0 or later. None is on PATH"):
        choosing.server_for(tmp_path)
    on_path(*SAID)
    assert choosing.server_for(tmp_path) == str(tmp_path / "debian/redis-server")
