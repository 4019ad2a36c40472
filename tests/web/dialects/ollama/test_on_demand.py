"""Pulling, loading and unloading through the package, on a real `up`."""

import threading
import time
from http.server import ThreadingHTTPServer

import ollama
import pytest

from benchmarks.rig import wait_for
from tests.tokenspool.commands.server.up import test_up
from tests.web.dialects.ollama.clients import client_of
from tests.web.dialects.openai.clients import user
from tests.workers.checkpoints.test_files import Hub
from tokenspool.tasks.models.status import Status
from tokenspool.web.dialects.ollama.pulling import show_progress

PULLED = "hf.co/org/tiny"
SEEDED = {"num_predict": 4, "seed": 1}


@pytest.fixture
def hub(tiny_model):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        files = {file.name: file.read_bytes() for file in tiny_model.iterdir()}
        server.repos = {"org/tiny": files, "org/empty": {}}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_download_is_one_layer_that_is_whole_before_the_load():
    statuses = [
        Status("loading"),
        Status("downloading", downloaded_bytes=3, size_bytes=10),
        Status("loading", size_bytes=10),
        Status("loaded", size_bytes=10),
    ]
    *_, begun, whole, loading, last = show_progress("a/b", statuses)
    assert (begun["completed"], begun["total"], whole) == (3, 10, begun | {"completed": 10})
    assert [loading, last] == [{"status": "loading model"}, {"status": "success"}]


@pytest.mark.slow
def test_a_model_is_pulled_kept_alive_stopped_loaded_and_deleted(deployment, tiny_model, hub):
    env = {"HF_ENDPOINT": hub, "HF_HOME": str(deployment.folder / "hub"), "HF_HUB_OFFLINE": "0"}
    env |= {"HF_HUB_CACHE": str(deployment.folder / "hub/cache"), "NO_PROXY": "127.0.0.1"}
    options = ("--model", tiny_model, "--name", "first", "--devices", "cpu", "--threads", 1)
    up = test_up.start_up(deployment, *options, env=env)
    with test_up.client_of(up) as http, client_of(http) as client:

        def loaded():
            return next((m for m in client.ps().models if m.model == f"{PULLED}:latest"), None)

        assert list(client.pull(PULLED, stream=True))[-1].status == "success"
        answer = client.chat(PULLED, user("a"), options=SEEDED, keep_alive="1h").message
        wait_for(lambda: 3000 < loaded().expires_at.timestamp() - time.time() < 3601)

        assert client.generate(PULLED, keep_alive=0).done_reason == "unload"
        wait_for(lambda: not loaded())
        assert client.generate(PULLED, keep_alive=0).done_reason == "unload"
        assert client.generate(PULLED, keep_alive=-1).done_reason == "load"
        assert loaded().expires_at.year > 2200
        assert client.chat(PULLED, user("a"), options=SEEDED, keep_alive=0).message == answer
        wait_for(lambda: not loaded())

        with pytest.raises(ollama.ResponseError, match="org/empty"):
            client.pull("org/empty")
        assert client.delete(PULLED).status == "success"
        with pytest.raises(ollama.ResponseError, match=r"These are: first\. "):
            client.show(PULLED)
    test_up.interrupt(up)
