from pathlib import Path

import gevent
import pytest

from tests import batching
from tokenspool.tasks.grammars.notes import GrammarNotes
from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.start import connect
from tokenspool.web.submit import structured
from tokenspool.web.submit.intake import MAX_HEADER_CHARACTERS, notices
from tokenspool.web.submit.structured import ResponseFormat, StrictSchema, asked_schema

CHAIN = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(20_000)} | {"20000": {}}


def submit(http, schema):
    shape = {"type": "json_schema", "json_schema": {"schema": schema}}
    return http.post("/v1/jobs", json={"prompt": "a", "max_tokens": 1, "response_format": shape})


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (None, "schema is needed"),
        ({"type": "strng"}, "strng"),
        ({"properties": {"a": 5}}, "#/properties/a must be an object"),
        ({"properties": {f"p{n}": True for n in range(2001)}}, "the limit is 2,000"),
        ({"$ref": "#/absent"}, "absent"),
        ({"$ref": "other.json"}, "other.json"),
        ({"$ref": "#"}, "cannot be enforced"),
        ({"type": "string", "pattern": "("}, "unclosed group"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"not": {}, "x-guidance": {"lenient": True}}, "allows no value"),
        ({"description": "x" * 2**20}, "the limit is 1,048,576"),
        ({"$ref": "#/$defs/0", "$defs": CHAIN}, "nested too deeply"),
    ],
    ids=range(12),
)
def test_a_schema_that_cannot_be_enforced_is_a_400_with_the_cause(http, schema, cause):
    response = submit(http, schema)
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith("response_format")
    assert cause in response.json()["error"]["message"]


def test_a_recursive_schema_with_common_keywords_is_taken(http):
    properties = {
        "名前": {"type": "string", "pattern": "^[a-z]+$", "description": 'a "b"\n%json }'},
        "born": {"type": "string", "format": "date"},
        "age": {"anyOf": [{"type": "integer", "minimum": 0}, {"type": "null"}], "default": None},
        "children": {"type": "array", "items": {"$ref": "#"}},
    }
    response = submit(http, {"type": "object", "title": "Person", "properties": properties})
    assert http.result(response.json()["id"])["status"] == "completed"
    assert "X-Schema-Loosened" not in response.headers


def test_every_route_names_what_it_loosened_in_a_header(http):
    schema = {"properties": {"色/s": {"type": "array", "uniqueItems": True}}}
    named = {"name": "paint", "schema": schema, "strict": True}
    shape = {"response_format": {"type": "json_schema", "json_schema": named}, "max_tokens": 1}
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    bodies = {
        "/v1/jobs": {"prompt": "a", "stream": True, **shape},
        "/v1/completions": {"prompt": "a", **shape},
        "/v1/chat/completions": chat | shape | {"stream": True},
        "/v1/responses": {
            "input": "a",
            "max_output_tokens": 1,
            "text": {"format": {"type": "json_schema", **named}},
        },
        "/v2/models/scripted/generate": {"text_input": "a", "parameters": shape},
    }
    place = "#/properties/%E8%89%B2~1s/uniqueItems"
    for path, body in bodies.items():
        assert http.post(path, json=body).headers["X-Schema-Loosened"] == place
    tool = {"type": "function", "function": {"name": "paint", "parameters": schema}}
    called = http.post("/v1/chat/completions", json=chat | {"tools": [tool], "tool_choice": tool})
    assert called.headers["X-Schema-Loosened"] == f"paint{place}"


NAMED = {"type": "json_schema", "name": "n", "schema": {"type": "null"}}
SHAPE, CHAT = {"response_format": NAMED}, {"messages": [{"role": "user", "content": "a"}]}
TOOLS = {"tools": [{"type": "function", "function": {"name": "clock"}}]}
SUBMITS = [
    ("/v1/jobs", {"prompt": "a"} | SHAPE),
    ("/v1/jobs", CHAT | SHAPE),
    ("/v1/jobs", CHAT | TOOLS),
    ("/v1/completions", {"prompt": "a"} | SHAPE),
    ("/v1/chat/completions", CHAT | SHAPE),
    ("/v1/responses", {"input": "a", "text": {"format": NAMED}}),
    ("/v1/messages", CHAT | {"output_config": {"format": NAMED}}),
    ("/v2/models/scripted/generate", {"text_input": "a"} | SHAPE),
    ("batch", {"prompt": "a"} | SHAPE),
]
COUNTS = [
    ("/v1/responses/input_tokens", {"input": "a", "text": {"format": NAMED}}),
    ("/v1/messages/count_tokens", CHAT | {"output_config": {"format": NAMED}}),
    ("/tokenize", CHAT | TOOLS),
]


def with_new_key(deployment, name, **limits):
    secret, _ = Keys(connect(deployment.redis_url)).create(name, **limits)
    return deployment.client(deployment.first_api, headers={"X-Api-Key": secret})


def tries(deployment, http, path, body, status=None):
    """Tell whether a request has a schema compiled, which shows in the API's ended children."""

    def page_faults():
        stats = (Path(f"/proc/{p.pid}/stat").read_text() for p in deployment.first_api.family())
        return sum(int(each.rpartition(")")[2].split()[8]) for each in stats)

    before, body = page_faults(), body | {"max_tokens": 1}
    if path == "batch":
        batching.ended(http, batching.create(http, batching.lines_of([body])))
    else:
        response = http.post(path, json=body)
        assert response.status_code == status if status else response.is_success, response.text
    return page_faults() > before


@pytest.mark.slow
def test_a_schema_is_tried_anew_for_each_key_on_every_route(deployment):
    deployment.simple()
    for number, each in enumerate(SUBMITS):
        ann, bob = (with_new_key(deployment, f"{name}-{number}") for name in ("ann", "bob"))
        assert [tries(deployment, http, *each) for http in (ann, ann, bob)] == [True, False, True]


def test_a_key_with_no_room_for_a_job_has_no_schema_compiled(deployment):
    deployment.simple()
    idle, busy = (with_new_key(deployment, f"key-{n}", max_jobs=n) for n in (0, 1))
    assert not [each for each in SUBMITS if tries(deployment, idle, *each, status=429)]
    assert not [each for each in COUNTS if tries(deployment, idle, *each)]
    job_id = busy.submit("[hold:0]")
    busy.headers["Idempotency-Key"] = "new"
    assert not tries(deployment, busy, *SUBMITS[0], status=429)
    busy.cancel(job_id)
    assert tries(deployment, busy, *SUBMITS[0])


def test_a_key_at_its_limit_can_retry_on_an_api_that_has_not_seen_its_schema(deployment):
    deployment.simple()
    http = with_new_key(deployment, "ann", max_jobs=1)
    http.headers["Idempotency-Key"] = "once"
    job_id = http.submit("[hold:0]", **SHAPE)
    other = deployment.client(deployment.api(), headers=http.headers).until_ready()
    assert other.post("/v1/jobs", json={"prompt": "[hold:0]"} | SHAPE).json()["id"] == job_id


def test_a_key_s_schema_takes_the_first_place_that_another_s_backlog_frees(monkeypatch):
    begun, real_trial = [], structured._try

    def noted_trial(lark):
        begun.append(lark)
        gevent.idle()  # In the API, waiting for the child lets the others come.
        return real_trial(lark)

    monkeypatch.setattr(structured, "_try", noted_trial)
    monkeypatch.setattr(structured, "_tried", {})
    asked = [(f'start: "{n}"', "", owner) for n, owner in enumerate("aaaaaab")]
    checks = [gevent.spawn(structured.checked_grammar, *each) for each in asked]
    gevent.joinall(checks, raise_error=True)
    assert begun.index('start: "6"') == 4


def test_a_long_list_of_loosened_keywords_is_cut_and_counted():
    places = [f"#/properties/p{n:03}/not" for n in range(500)]
    spec = JobSpec([1], 1, grammar=GrammarNotes(places).attach('start: "a"'))
    (header,) = notices(NewJob(spec, 60)).values()
    *shown, rest = header.split(", ")
    assert (shown, rest) == (places[: len(shown)], f"and {500 - len(shown)} more")
    assert MAX_HEADER_CHARACTERS - 30 < len(header) < MAX_HEADER_CHARACTERS + 30


@pytest.mark.parametrize(
    "shape",
    [
        {"type": "json_object", "schema": {"required": ["a"]}, "strict": True},
        {"type": "json_object", "json_schema": {"schema": {"required": ["a"]}, "strict": True}},
        {"type": "json_schema", "schema": {"type": "object", "required": ["a"]}, "strict": True},
    ],
)
def test_a_schema_is_enforced_wherever_in_the_response_format_it_stands(shape):
    schema = asked_schema(ResponseFormat.model_validate(shape))
    assert schema == {"type": "object", "required": ["a"]}
    assert isinstance(schema, StrictSchema)
