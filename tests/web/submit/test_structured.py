from pathlib import Path

import pytest

from tests import batching
from tokenspool.tasks.grammars.notes import GrammarNotes
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.start import connect
from tokenspool.web.submit.structured import (
    MAX_HEADER_CHARACTERS,
    ResponseFormat,
    StrictSchema,
    asked_schema,
    loosened_header,
)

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


@pytest.mark.slow
def test_a_schema_is_tried_anew_for_each_key_on_every_route(deployment):
    deployment.simple()
    api, keys = deployment.first_api, Keys(connect(deployment.redis_url))
    named = {"type": "json_schema", "name": "n", "schema": {"type": "null"}}
    shape, chat = {"response_format": named}, {"messages": [{"role": "user", "content": "a"}]}
    tools = [{"type": "function", "function": {"name": "clock"}}]
    bodies = [
        ("/v1/jobs", {"prompt": "a"} | shape),
        ("/v1/jobs", chat | shape),
        ("/v1/jobs", chat | {"tools": tools}),
        ("/v1/completions", {"prompt": "a"} | shape),
        ("/v1/chat/completions", chat | shape),
        ("/v1/responses", {"input": "a", "text": {"format": named}}),
        ("/v1/responses/input_tokens", {"input": "a", "text": {"format": named}}),
        ("/v1/messages", chat | {"output_config": {"format": named}}),
        ("/v2/models/scripted/generate", {"text_input": "a"} | shape),
        ("/tokenize", chat | {"tools": tools}),
        ("batch", {"prompt": "a"} | shape),
    ]

    def faults_of_ended_children():
        stats = (Path(f"/proc/{each.pid}/stat").read_text() for each in api.family())
        return sum(int(each.rpartition(")")[2].split()[8]) for each in stats)

    def is_tried(http, path, body):
        before, body = faults_of_ended_children(), body | {"max_tokens": 1}
        if path == "batch":
            batching.ended(http, batching.create(http, batching.lines_of([body])))
        else:
            http.post(path, json=body).raise_for_status()
        return faults_of_ended_children() > before

    for number, (path, body) in enumerate(bodies):
        secrets = [keys.create(f"{name}-{number}")[0] for name in ("ann", "bob")]
        ann, bob = (deployment.client(api, headers={"X-Api-Key": each}) for each in secrets)
        assert [is_tried(each, path, body) for each in (ann, ann, bob)] == [True, False, True], path


def test_a_long_list_of_loosened_keywords_is_cut_and_counted():
    places = [f"#/properties/p{n:03}/not" for n in range(500)]
    (header,) = loosened_header(GrammarNotes(places).attach('start: "a"')).values()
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
