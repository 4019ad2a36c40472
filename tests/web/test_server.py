"""gunicorn's parent, with a clock that the test moves."""

import signal
import subprocess
import sys
from types import SimpleNamespace

import httpx
import pytest

from benchmarks.rig import ROOT, wait_for
from tokenspool.web.server import Parent


@pytest.fixture
def parent(monkeypatch):
    parent = Parent.__new__(Parent)
    parent.now = parent.heard_at = 1000
    parent.timeout, parent.log, parent.signals = 30, SimpleNamespace(critical=print), []
    child = SimpleNamespace(aborted=False, tmp=SimpleNamespace(last_update=lambda: parent.heard_at))
    parent.WORKERS, parent.kill_worker = {1: child}, lambda pid, sent: parent.signals.append(sent)
    for module in ("tokenspool.web.server", "gunicorn.arbiter"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(monotonic=lambda: parent.now))
    look(parent, 60)
    return parent


def look(parent, seconds, is_answered=True):
    for _ in range(seconds):
        parent.now += 1
        parent.murder_workers()
        parent.heard_at = parent.now if is_answered else parent.heard_at


def test_a_child_that_was_frozen_with_its_parent_lives_on(parent):
    parent.now += 65
    look(parent, 60)
    assert parent.signals == []


@pytest.mark.parametrize("frozen", [0, 65])
def test_a_child_that_hangs_is_still_killed(parent, frozen):
    parent.now += frozen
    look(parent, 33, is_answered=False)
    assert parent.signals[:2] == [signal.SIGABRT, signal.SIGKILL]


# In a process of its own, since the collector's state is the whole process's.
COUNT_FULL_COLLECTIONS = """
import gc
from tokenspool.web.server import space_collections

for readers in (5000, 0):
    gc.collect()
    space_collections(readers)
    before = gc.get_stats()[2]["collections"]
    streams = [[] for _ in range(3_000_000)]
    print(gc.get_stats()[2]["collections"] - before)
    del streams
"""


def test_full_collections_pause_while_many_streams_are_open_and_resume_after():
    printed = subprocess.check_output([sys.executable, "-c", COUNT_FULL_COLLECTIONS], cwd=ROOT)
    crowded, empty = map(int, printed.split())
    assert crowded == 0 < empty


def test_several_processes_share_the_port_and_each_serves_the_jobs_of_all(deployment):
    deployment.redis()
    api = deployment.api("--api-processes", "2")
    deployment.scripted_worker()
    http = deployment.client(api).until_ready()
    wait_for(lambda: "tokenspool_api_processes 2" in http.get("/metrics").text)
    job = http.post("/v1/jobs", json={"prompt": "a", "max_tokens": 3}).json()
    _, first, second = api.family()
    for serving, other in (second, first), (first, second):
        serving.resume()
        other.suspend()
        shown = httpx.get(f"{api.url}/v1/jobs/{job['id']}?wait=20", timeout=30, trust_env=False)
        assert shown.json()["status"] == "completed"
