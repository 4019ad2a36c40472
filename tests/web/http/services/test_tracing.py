"""Traces, as an OTLP receiver gets them from a real API process."""

import json
import os
import secrets
import subprocess
import sys
from types import SimpleNamespace

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.rig import clean_environment, free_port, wait_for
from tests.deployment import SHORT_LEASE, Deployment
from tests.receiver import Receiver
from tests.scripted_worker import say
from tokenspool.web.http.services import tracing

ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
KEY, CALLER = "the-admin-key", "00f067aa0ba902b7"
USER = [{"role": "user", "content": "a"}]


def values(attributes):
    def value(any_value):
        found = getattr(any_value, any_value.WhichOneof("value"))
        return list(map(value, found.values)) if hasattr(found, "values") else found

    return {each.key: value(each.value) for each in attributes}


class Collector(Receiver):
    def spans(self):
        return [
            SimpleNamespace(
                name=span.name,
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                start=span.start_time_unix_nano / 1e9,
                end=span.end_time_unix_nano / 1e9,
                is_error=span.status.code == span.status.STATUS_CODE_ERROR,
                links=[link.trace_id.hex() for link in span.links],
                values=values(span.attributes),
                resource=values(source.resource.attributes),
            )
            for arrival in list(self.arrivals)
            for source in ExportTraceServiceRequest.FromString(arrival.body).resource_spans
            for scope in source.scope_spans
            for span in scope.spans
        ]

    def tree(self, trace_id, count):
        """Wait for so many spans of a trace, and return its root, with `children` in order."""

        def arrived():
            found = [span for span in self.spans() if span.trace == trace_id]
            return len(found) >= count and found

        spans = sorted(wait_for(arrived, 20, "spans"), key=lambda span: (span.start, span.end))
        for span in spans:
            span.children = [each for each in spans if each.parent == span.id]
        [root] = [span for span in spans if span.parent in ("", CALLER)]
        return root


def shape(span):
    return {span.name: list(map(shape, span.children))} if span.children else span.name


def traced(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{CALLER}-{flags}"}


def variables(url, **more):
    return {ENDPOINT: url, "OTEL_BSP_SCHEDULE_DELAY": "20", **more}


@pytest.fixture(scope="module")
def own(redis_program):
    with Collector() as collector, Deployment() as rig:
        rig.server, rig.collector = rig.redis(), collector
        env = variables(collector.url, OTEL_SERVICE_NAME="ours", OTEL_EXPORTER_OTLP_HEADERS="a=b")
        api = rig.api("--api-key", KEY, env=env)
        for task in ("generate", "embed", "rerank"):
            rig.scripted_worker("--task", task)
        rig.http = rig.client(api, headers={"Authorization": f"Bearer {KEY}"}).until_ready()
        wait_for(lambda: len(rig.http.workers()) == 3)
        yield rig


def test_a_traceparent_leads_to_the_request_its_wait_its_prompt_and_its_generation(own):
    trace_id, headers = traced()
    prompt = f"[read:0.2][pace:0.05]{say('the small dog')} a secret"
    body = {"messages": [{"role": "user", "content": prompt}], "stream": True, "max_tokens": 30}
    response = own.http.post("/v1/chat/completions?token=hidden", json=body, headers=headers)
    job = own.http.result(response.headers["X-Job-Id"])
    request = own.collector.tree(trace_id, 6)
    attempt = {"attempt": ["prompt", "generation"]}
    assert shape(request) == {"POST /v1/chat/completions": [{"chat scripted": ["wait", attempt]}]}
    [whole] = request.children
    computed, generation = whole.children[1].children
    assert computed.end - computed.start >= 0.2
    assert request.start - 0.002 <= whole.start < generation.start < generation.end <= request.end
    assert (request.parent, request.resource["service.name"]) == (CALLER, "ours")
    assert request.values["http.response.status_code"] == 200
    assert whole.values == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "tokenspool",
        "gen_ai.request.model": "scripted",
        "gen_ai.request.max_tokens": 30,
        "gen_ai.request.temperature": 1.0,
        "gen_ai.request.top_p": 1.0,
        "gen_ai.response.id": job["id"],
        "gen_ai.response.model": "scripted",
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.usage.input_tokens": job["usage"]["prompt_tokens"],
        "gen_ai.usage.cache_read.input_tokens": job["usage"]["cached_tokens"],
        "gen_ai.usage.output_tokens": job["usage"]["completion_tokens"],
        "tokenspool.job.status": "completed",
        "tokenspool.request.id": response.headers["X-Request-Id"],
    }
    sent = b"".join(each.body for each in own.collector.arrivals).decode("latin-1")
    assert not [word for word in ("secret", "small dog", "hidden", KEY) if word in sent]
    assert (own.collector.arrivals[0].path, own.collector.arrivals[0].headers["a"]) == (
        "/v1/traces",
        "b",
    )


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        ("/v1/jobs", {"prompt": "a", "max_tokens": 2}, "text_completion scripted"),
        ("/v1/completions", {"prompt": "a", "max_tokens": 2}, "text_completion scripted"),
        ("/v1/responses", {"input": say("a"), "store": False}, "chat scripted"),
        ("/v1/messages", {"messages": USER, "max_tokens": 2}, "chat scripted"),
        ("/api/chat", {"messages": USER, "options": {"num_predict": 2}}, "chat scripted"),
        ("/v2/models/scripted/generate", {"text_input": say("a")}, "text_completion scripted"),
        ("/v1/embeddings", {"input": "a"}, "embeddings embedder"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "rerank reranker"),
    ],
)
def test_every_dialect_and_kind_of_job_is_traced(own, path, body, name):
    (trace_id, headers), model = traced(), name.split()[1]
    body = body if path.startswith("/v2") else body | {"model": model}
    own.http.post(path, json=body, headers=headers).raise_for_status()
    parts = ["prompt", "generation"] if model == "scripted" else ["prompt"]
    [job] = own.collector.tree(trace_id, 4 + len(parts)).children
    assert (job.name, [each.name for each in job.children]) == (name, ["wait", "attempt"])
    assert sorted(each.name for each in job.children[1].children) == sorted(parts)


def test_a_key_that_is_sent_in_a_path_by_mistake_is_in_no_span(own):
    trace_id, headers = traced()
    assert own.http.delete("/v1/keys/a-pasted-key", headers=headers).status_code == 404
    assert own.collector.tree(trace_id, 1).name.startswith("DELETE /v1/keys/<")
    assert not [each for each in own.collector.arrivals if b"a-pasted-key" in each.body]


def test_an_unsampled_request_and_a_poll_are_not_traced_but_a_bare_post_is(own):
    def send(method, name, headers):
        body = {"prompt": "[fail:1]", "model": "scripted"} if method == "POST" else None
        headers |= {"X-Request-Id": name}
        answer = own.http.request(method, "/v1/jobs", json=body, headers=headers).json()
        return body and own.http.result(answer["id"])

    def named(name):
        return [s for s in own.collector.spans() if s.values.get("tokenspool.request.id") == name]

    send("POST", "unsampled", traced("00")[1])
    send("GET", "poll", {})
    send("POST", "bare", {"traceparent": "nonsense"})
    [job] = own.collector.tree(wait_for(lambda: named("bare"))[0].trace, 6).children
    assert (job.is_error, job.values["error.type"]) == (True, "generation_failed")
    assert named("unsampled") == named("poll") == []


def test_each_line_of_a_batch_has_a_trace_that_links_to_the_batchs_request(own):
    body = {"model": "scripted", "prompt": "a", "max_tokens": 2}
    line = {"method": "POST", "url": "/v1/completions", "body": body}
    lines = "\n".join(json.dumps(line | {"custom_id": name}) for name in "ab")
    file = own.http.post("/v1/files", data={"purpose": "batch"}, files={"file": ("in", lines)})
    trace_id, headers = traced()
    asked = {"input_file_id": file.json()["id"], "endpoint": "/v1/completions"}
    batch = own.http.post("/v1/batches", json=asked, headers=headers)

    def linked():
        found = [span for span in own.collector.spans() if span.links == [trace_id]]
        return len(found) == 2 and found

    roots = [own.collector.tree(span.trace, 5) for span in wait_for(linked, 20)]
    assert len({trace_id, *(root.trace for root in roots)}) == 3
    assert {root.values["tokenspool.batch.id"] for root in roots} == {batch.json()["id"]}
    assert {r.values["tokenspool.request.id"] for r in roots} == {batch.headers["X-Request-Id"]}


@pytest.mark.slow
def test_an_attempt_whose_worker_was_killed_shows_up_before_its_takeover(deployment):
    with Collector() as collector:
        deployment.redis()
        http = deployment.client(deployment.api(*SHORT_LEASE, env=variables(collector.url)))
        first, (trace_id, headers) = deployment.scripted_worker(*SHORT_LEASE), traced()
        body = {"prompt": "[pace:0.05]", "max_tokens": 40}
        job_id = http.until_ready().post("/v1/jobs", json=body, headers=headers).json()["id"]
        http.until_tokens(job_id, 3)
        killed = first.id
        first.kill()
        second = deployment.scripted_worker()
        [job] = collector.tree(trace_id, 10).children
    parts = ["prompt", "generation"]
    assert list(map(shape, job.children)) == [
        "wait",
        {"attempt": parts},
        "wait",
        {"takeover": parts},
    ]
    lost, taken = job.children[1::2]
    assert (lost.is_error, taken.is_error, job.is_error) == (True, False, False)
    told = [
        [each.values[f"tokenspool.attempt.{name}"] for each in (lost, taken)]
        for name in ("worker", "outcome", "tokens")
    ]
    assert told[:2] == [[killed, second.id], ["worker_lost", "completed"]]
    assert sum(told[2]) == 40


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["hangs", "is down"])
def test_a_collector_in_trouble_stops_neither_jobs_nor_the_apis_exit(deployment, trouble):
    with Collector(then="hang") as collector:
        url = collector.url if trouble == "hangs" else f"http://127.0.0.1:{free_port()}"
        deployment.redis()
        patient = {"OTEL_EXPORTER_OTLP_TIMEOUT": "600", "OTEL_BSP_MAX_QUEUE_SIZE": "128"}
        api = deployment.api("--grace", "600", env=variables(url, **patient))
        deployment.scripted_worker()
        http = deployment.client(api).until_ready()
        assert {http.run("a", max_tokens=2)["status"] for _ in range(40)} == {"completed"}
        assert trouble == "is down" or collector.until()
        assert api.terminate() == 0
        assert len(api.output.splitlines()) < 10


@pytest.mark.slow
def test_a_stopping_api_sends_its_last_spans(deployment):
    with Collector() as collector:
        deployment.redis()
        api = deployment.api(env={ENDPOINT: collector.url, "OTEL_BSP_SCHEDULE_DELAY": "600000"})
        trace_id, headers = traced()
        deployment.client(api).get("/a/secret/path", headers=headers)
        api.terminate()
        assert shape(collector.tree(trace_id, 1)) == "GET"
        assert b"secret" not in collector.arrivals[0].body


@pytest.mark.slow
def test_we_import_nothing_of_opentelemetry_when_it_is_off():
    """redis-py imports its metrics wherever they are installed."""
    code = (
        "import sys, redis; before = set(sys.modules);"
        "import tokenspool.web.app, tokenspool.web.http.services as services;"
        "assert services.create_tracer(None) is None;"
        "print([name for name in {*sys.modules} - before if name.startswith('opentelemetry')])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], env=clean_environment()) == b"[]\n"


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({}, "pip install '.[otel]'"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "only http/protobuf"),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "collector:4318"}, "TRACES_ENDPOINT must be a URL"),
        ({"OTEL_SDK_DISABLED": "true"}, ""),
        ({"OTEL_TRACES_EXPORTER": "none"}, ""),
    ],
)
def test_what_cannot_be_traced_is_warned_of_with_its_cure(monkeypatch, caplog, more, said):
    monkeypatch.setattr(os, "environ", {ENDPOINT: "http://127.0.0.1:1", **more})
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    monkeypatch.delitem(sys.modules, f"{tracing.__name__}.tracer", raising=False)
    assert tracing.create_tracer(None) is None
    assert said in caplog.text
    assert bool(said) == bool(caplog.text)
