"""A call that waits keeps only what it needs of its body."""

import json
import socket
from contextlib import ExitStack

import pytest

from benchmarks.rig import wait_for
from tests.batching import open_jobs

CALLS = 12
JUNK = [{}] * 140_000  # 10 MB as Python's objects
CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1, "junk": JUNK}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/responses": {"input": "hi", "max_output_tokens": 16, "junk": JUNK},
    "/v2/models/scripted/generate": {"text_input": "hi", "junk": JUNK},
}


@pytest.mark.slow
def test_the_api_does_not_grow_by_the_bodies_of_the_calls_that_wait(deployment):
    http = deployment.simple()
    deployment.first_worker.terminate()
    api, waiting = deployment.first_api.family()[1], 0
    before = api.memory_info().rss
    with ExitStack() as stack:
        for path, body in BODIES.items():
            for stream in (False, True):
                content = json.dumps(body | {"stream": stream}).encode()
                head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}"
                for _ in range(CALLS):
                    where = (http.base_url.host, http.base_url.port)
                    client = stack.enter_context(socket.create_connection(where))
                    client.sendall(f"{head}\r\n\r\n".encode() + content)
                waiting += CALLS
                wait_for(lambda count=waiting: len(open_jobs(http)) == count)
                assert api.memory_info().rss - before < 60e6, (path, stream)
