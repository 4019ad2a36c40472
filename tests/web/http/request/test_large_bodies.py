import json
from contextlib import contextmanager

import pytest
from flask import Flask, g

from tokenspool.web.http.access.callers import Caller
from tokenspool.web.http.request import large_bodies
from tokenspool.web.http.request.body import read_body
from tokenspool.web.http.request.errors import ApiError
from tokenspool.web.http.request.large_bodies import LARGE_BYTES


def test_one_keys_large_bodies_hold_up_neither_its_small_ones_nor_another_keys(monkeypatch):
    monkeypatch.setattr(large_bodies, "MAX_BYTES_PER_KEY", 5 * LARGE_BYTES)
    app = Flask(__name__)
    app.teardown_request(lambda _: large_bodies.release())

    @contextmanager
    def open_request(owner, mebibytes):
        body = {"prompt": "x" * int(mebibytes * LARGE_BYTES)}
        with app.app_context(), app.test_request_context(data=json.dumps(body)):
            g.caller = Caller(owner)
            assert read_body() == body
            yield

    with open_request("ann", 4.5):
        with pytest.raises(ApiError) as refusal, open_request("ann", 1.1):
            pass
        with open_request("ann", 0.9), open_request("bob", 4.5):
            pass
    assert (refusal.value.status, refusal.value.code) == (429, "too_many_large_requests")
    with open_request("ann", 4.5):
        pass
