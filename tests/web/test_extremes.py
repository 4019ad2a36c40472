"""Requests up to the stated limits, on every route of the OpenAPI document."""

import random
from collections import defaultdict

import pytest

from benchmarks.rig import wait_for
from benchmarks.serving.extremes import URL, extremes
from tests.deployment import Deployment

MAX_ERROR_BYTES = 2000
MAX_PEAK_BYTES = 768 * 2**20


@pytest.fixture(scope="module")
def server(redis_program):
    with Deployment() as deployment:
        deployment.http = deployment.simple()
        deployment.scripted_worker("--task", "embed")
        wait_for(lambda: len(deployment.http.workers()) == 2)
        deployment.document = deployment.http.get("/openapi.json").json()
        deployment.routes = defaultdict(list)
        for each in extremes(deployment.document, "scripted"):
            deployment.routes[each.route].append(each)
        yield deployment


def status_of(server, extreme, share):
    """It also checks that the server did not fail, and that a refusal is short."""
    method, path, body, content_type = extreme.at(share)
    response = server.http.request(
        method, path, content=body, headers={"Content-Type": content_type}
    )
    what = f"{extreme.route} {extreme.part} at {share}: {response.text[:300]}"
    # A 503 is the answer while Redis or the worker stalls.
    assert response.status_code < 500 or response.status_code == 503, what
    assert response.is_success or len(response.content) < MAX_ERROR_BYTES, what
    # The limits that every body has are not what refuses it, or it would try nothing else.
    assert response.status_code != 413 or share > 1 or "JSON in text" in extreme.part, what
    return response.status_code


@pytest.mark.slow
def test_every_route_answers_drawn_requests_or_refuses_them_briefly(server):
    paths = server.document["paths"]
    assert set(server.routes) == {
        f"{verb.upper()} {path}" for path in paths for verb in paths[path]
    }
    for route, parts in server.routes.items():
        draw = random.Random(route)
        for extreme in draw.sample(parts, min(len(parts), 6)):
            status_of(server, extreme, 10 ** draw.uniform(-5, -2))


@pytest.mark.slow
def test_every_body_at_and_over_its_limits_takes_bounded_memory(server):
    for route, parts in server.routes.items():
        if bodies := [each for each in parts if each.part != URL]:
            extreme = random.Random(route).choice(bodies)
            status_of(server, extreme, 1)
            status_of(server, extreme, 1.1)
    with open(f"/proc/{server.first_api.family()[1].pid}/status") as status:
        [peak] = [int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM")]
    assert peak < MAX_PEAK_BYTES
