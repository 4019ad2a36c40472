"""Downloads from a hub of our own on this machine, which can break off."""

import json
import random
import shutil
from pathlib import Path

import pytest

from tests.workers.checkpoints import test_files
from tests.workers.checkpoints.test_files import Hub, sha256
from tokenspool.errors import StartError
from tokenspool.workers.checkpoints import download
from tokenspool.workers.checkpoints.gguf.files import find_gguf

WEIGHTS = random.Random(1).randbytes(3 * 2**20)
HALF = len(WEIGHTS) // 2
repos = test_files.repos


@pytest.fixture
def hub(repos, monkeypatch):
    """It sends the weights up to `ends_at`, and notes where each request began."""
    repos["org/g"] = {"m-Q8_0.gguf": WEIGHTS}
    state, usual = {"ends_at": len(WEIGHTS), "starts": [], "sent": WEIGHTS}, Hub.do_GET

    def get(self):
        if "/tree/" in self.path:
            entry = {"type": "file", "path": "m-Q8_0.gguf", "size": len(WEIGHTS), "oid": "0"}
            status, body = 200, json.dumps([entry]).encode()
            length = len(body)
        elif self.path.endswith(".gguf"):
            state["starts"].append(start := int(self.headers.get("Range", "bytes=0-")[6:-1]))
            status, length = 206 if start else 200, len(WEIGHTS) - start
            body = state["sent"][start : state["ends_at"]]
        else:
            return usual(self)
        self.send_response(status)
        self.send_header("Content-Length", length)
        self.end_headers()
        return self.wfile.write(body)

    monkeypatch.setattr(Hub, "do_GET", get)
    monkeypatch.setattr(download, "MAX_BREAKS_IN_A_ROW", 1)
    monkeypatch.setattr(download, "RESERVE_BYTES", 0)
    return state


def test_a_download_goes_on_where_it_broke_off_and_tells_how_far_it_is(hub):
    hub["ends_at"] = HALF
    with pytest.raises(StartError, match="cannot download org/g"):
        find_gguf("org/g:Q8_0")
    hub["ends_at"], hub["starts"], told = len(WEIGHTS), [], []
    with download.progress_to(told.append):
        file = find_gguf("org/g:Q8_0")
    assert (hub["starts"], file.read_bytes() == WEIGHTS) == ([HALF], True)
    assert (told[0].done >= HALF, told[-1]) == (True, (len(WEIGHTS), len(WEIGHTS)))
    assert [each.name for each in (file.parents[2] / "blobs").iterdir()] == [sha256(WEIGHTS)]


def test_a_download_that_the_disk_cannot_hold_is_refused_before_it_begins(hub, monkeypatch):
    free = shutil.disk_usage(Path.cwd())._replace(free=len(WEIGHTS) - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: free)
    with pytest.raises(StartError, match=r"needs 3 MiB more.*set HF_HOME"):
        find_gguf("org/g:Q8_0")
    assert hub["starts"] == []


def test_a_file_that_came_damaged_is_not_kept(hub):
    hub["sent"] = WEIGHTS[::-1]
    with pytest.raises(StartError, match="came damaged"):
        find_gguf("org/g:Q8_0")
    hub["sent"] = WEIGHTS
    assert find_gguf("org/g:Q8_0").read_bytes() == WEIGHTS
