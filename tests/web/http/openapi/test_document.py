import json
import os
import re
from dataclasses import fields
from unittest.mock import Mock

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

import tokenspool
from benchmarks.rig import wait_for
from tests.deployment import Deployment
from tests.scripted_worker import scripted_model
from tokenspool.tasks.models.model import Offer
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.models.status import Status
from tokenspool.tasks.models.supervision import Supervision
from tokenspool.tasks.start import connect
from tokenspool.web.app import create_app
from tokenspool.web.http.openapi.document import describe

EXAMPLES = int(os.environ.get("OPENAPI_EXAMPLES", "4"))
CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]
KEY = "the-admin-key"
SIGNED = {"Authorization": f"Bearer {KEY}"}
RERANK = {"query": "a", "documents": ["a"], "return_documents": True}
CHAT = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def own_http(redis_program):
    """Its jobs are short, and with no webhook secret it calls none of the random URLs."""
    with Deployment() as own:
        http = own.simple("--api-key", KEY, worker=("--context", "300", "--concurrency", "128"))
        http.headers.update(SIGNED)
        own.scripted_worker("--task", "embed")
        own.scripted_worker("--task", "rerank")
        wait_for(lambda: len(http.workers()) == 3)
        yield http


@pytest.fixture(scope="module")
def document(own_http):
    loaded = schemathesis.openapi.from_dict(own_http.get("/openapi.json").json())
    loaded.config.update(base_url=own_http.url)
    return loaded


def things_that_exist(http):
    line = {"custom_id": "1", "url": "/v1/jobs", "body": {"prompt": "a", "max_tokens": 1}}
    upload = {"data": {"purpose": "batch"}, "files": {"file": json.dumps(line).encode()}}
    used, spare = (http.post("/v1/files", **upload).json()["id"] for _ in range(2))
    of_table = {"endpoint": "/v1/jobs", "metadata": {"table": {"file_id": used}}}
    batch = http.post("/v1/batches", json={"input_file_id": used, **of_table})
    response = http.post("/v1/responses", json={"input": "a", "max_output_tokens": 2})
    chat = http.post("/v1/chat/completions", json={"messages": CHAT, "max_tokens": 2})
    return {
        "job_id": http.run("a", max_tokens=2)["id"],
        "embedding_id": http.post("/v1/embeddings", json={"input": "a"}).json()["id"],
        "rerank_id": http.post("/v1/rerank", json=RERANK).json()["id"],
        "response_id": response.json()["id"],
        "completion_id": chat.json()["id"],
        "file_id": spare,
        "batch_id": batch.json()["id"],
        "key_id": http.post("/v1/keys", json={"name": spare}).json()["id"],
        "name": "scripted",
        "version": "1",
    }


def operations(document):
    """Those that delete come last."""
    found = [each.ok() for each in document.get_all_operations()]
    return sorted(found, key=lambda each: each.method == "delete")


def test_the_document_is_valid_and_has_every_route_and_no_other(document):
    document.validate()
    routes = {
        f"{method} " + re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", rule.rule)
        for rule in create_app(Mock()).url_map.iter_rules()
        for method in rule.methods - {"HEAD", "OPTIONS"}
    }
    assert {each.label for each in operations(document)} == routes
    assert all(each.definition.raw["summary"] for each in operations(document))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("Job", tokenspool.Job),
        ("JobUsage", tokenspool.Usage),
        ("Batch", tokenspool.Batch),
        ("NewKey", tokenspool.ApiKey),
        ("DailyUsage", tokenspool.DailyUsage),
        ("Model", tokenspool.Model),
    ],
)
def test_every_attribute_of_the_python_client_is_a_field_that_the_server_promises(name, kind):
    promised = describe(create_app(Mock()))["components"]["schemas"][name]["required"]
    assert {each.name for each in fields(kind)} - set(promised) == {"raw"}


def test_every_route_succeeds_with_an_answer_that_fits_the_document(own_http, document):
    known = things_that_exist(own_http)
    kept = things_that_exist(own_http)["file_id"]
    bodies = {
        "jobs": {"prompt": "a", "max_tokens": 1},
        "chat/completions": {"messages": CHAT, "logprobs": True, "top_logprobs": 1},
        "completions": {"prompt": "a", "logprobs": 1},
        "responses": {"input": "a", "top_logprobs": 1},
        "responses/input_tokens": {"input": "a"},
        "messages": {"messages": CHAT, "max_tokens": 2},
        "messages/count_tokens": {"messages": CHAT},
        "/api/chat": {"messages": CHAT, "stream": False, "options": {"num_predict": 2}},
        "/api/generate": {"prompt": "a", "stream": False, "top_logprobs": 1},
        "/api/embed": {"input": ["a"]},
        "/api/embeddings": {"prompt": "a"},
        "/api/show": {"model": "scripted"},
        "/api/pull": {"model": "scripted", "stream": False},
        "/api/delete": {"model": "idle"},
        "/tokenize": {"prompt": "a", "return_token_strs": True},
        "/detokenize": {"tokens": [5]},
        "embeddings": {"input": "a"},
        **dict.fromkeys(("rerank", "/v2/rerank", "/rerank"), RERANK),
        "keys": {"name": "new", "expires_at": "1d"},
        "keys/{key_id}": {"tokens_per_day": 5},
        "models": {"model": "scripted"},
        "default_model": {"model": "scripted"},
        "files": {"purpose": "batch", "file": b"{}"},
        "batches": {"input_file_id": kept, "endpoint": "/v1/jobs"},
        "tables/preview": {"file_id": kept},
        "tables/batches": {"file_id": kept},
    }
    supervisor = Supervision(connect(own_http.redis_url))
    for operation in operations(document):
        given_body = bodies.get(operation.path.removeprefix("/v1/"), {"text_input": "a"})
        known["name"] = "client.js" if operation.path.startswith("/page") else "scripted"
        if operation.label in ("DELETE /v1/models/{name}", "DELETE /api/delete"):
            known["name"] = "idle"
            Registry(connect(own_http.redis_url)).publish(scripted_model("idle"), Offer(100))
        if operation.label.startswith("POST /v1/models"):
            supervisor.report({"scripted": Status("loaded", is_configured=True, order=10**15)})
        case = operation.Case(
            path_parameters={k: v for k, v in known.items() if f"{{{k}}}" in operation.path},
            **{"body": given_body} if operation.body else {},
        )
        assert case.call_and_validate(headers=SIGNED, checks=CHECKS).status_code < 300, (
            operation.label
        )
        supervisor.leave()


@pytest.mark.slow
@pytest.mark.parametrize("mode", GenerationMode)
def test_schemathesis_finds_no_server_error_and_no_mismatch(own_http, document, mode):
    known, statuses = things_that_exist(own_http), []

    def probe(case):
        # Random names would nearly all end at the 404.
        if len(statuses) % 4:
            case.path_parameters = {name: known[name] for name in case.path_parameters or ()}
            for name in ("model", "webhook_url", "previous_response_id"):
                if isinstance(case.body, dict) and isinstance(case.body.get(name), str):
                    del case.body[name]
        statuses.append(
            case.call_and_validate(headers=SIGNED, checks=CHECKS, timeout=60).status_code
        )

    limits = {"phases": [Phase.generate], "suppress_health_check": list(HealthCheck)}
    for operation in operations(document):
        if operation.body or operation.query:
            cases = operation.as_strategy(generation_mode=mode)
            settings(max_examples=EXAMPLES, **limits)(given(cases)(probe))()
    print({status: statuses.count(status) for status in sorted(set(statuses))})
    assert (200 if mode is GenerationMode.POSITIVE else 400) in statuses
