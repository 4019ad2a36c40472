"""No route ignores a field that would change the answer."""

import pytest

CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
BODIES = {
    "/v1/jobs": {"prompt": "a", "max_tokens": 1},
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/completions": {"prompt": "a", "max_tokens": 1},
    "/v1/responses": {"input": "a", "max_output_tokens": 1},
    "/v2/models/scripted/generate": {"text_input": "a", "max_tokens": 1},
}
FOREIGN = {
    "json_schema": {},
    "grammar": 'root ::= "a"',
    "structured_outputs": {"choice": ["a"]},
    "guided_regex": "a+",
    "format": "json",
    "typical_p": 0.5,
    "mirostat": 2,
    "repeat_penalty": 1.3,
    "enable_thinking": False,
    "stop_token_ids": [5],
}
DEFAULTS = {"grammar": "", "typical_p": 1.0, "mirostat": 0, "n": 1, "tools": [], "user": "me"}


@pytest.mark.parametrize("path", BODIES)
def test_another_servers_field_is_a_400_that_names_it(http, path):
    for name, value in FOREIGN.items():
        response = http.post(path, json=BODIES[path] | {name: value})
        assert (response.status_code, name in response.text) == (400, True), name


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        ("/v1/completions", "tools", [{"type": "function", "function": {"name": "a"}}]),
        ("/v1/chat/completions", "max_output_tokens", 5),
        ("/v1/chat/completions", "text", {"format": {"type": "json_object"}}),
        ("/v1/responses", "n", 2),
        ("/v2/models/scripted/generate", "messages", CHAT["messages"]),
    ],
)
def test_a_field_of_another_of_our_routes_is_refused_too(http, path, name, value):
    response = http.post(path, json=BODIES[path] | {name: value})
    assert (response.status_code, f"{name} is not supported" in response.text) == (400, True)


@pytest.mark.parametrize("path", list(BODIES)[1:])
def test_values_that_change_nothing_are_taken(http, path):
    assert http.post(path, json=BODIES[path] | DEFAULTS).status_code == 200
