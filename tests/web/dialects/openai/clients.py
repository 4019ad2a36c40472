"""The openai package as a client, and its types as the judge of what is on the wire."""

import json

import openai
from openai.types.responses import ResponseStreamEvent
from openresponses_types import types as open_responses
from pydantic import TypeAdapter

from tests.scripted_worker import say
from tokenspool.web.dialects.openai.responses.open_responses import restate_event

EVENT = TypeAdapter(ResponseStreamEvent)
OPEN_EVENTS = {
    next(iter(kind.model_fields["type"].annotation)).value: kind
    for name, kind in vars(open_responses).items()
    if name.endswith("StreamingEvent")
}
WEATHER = {
    "name": "weather",
    "description": "The weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Lima"]}, "days": {"enum": [1, 2]}},
        "required": ["city"],
    },
}
CLOCK = {"name": "clock"}
CHAT_TOOLS = [{"type": "function", "function": each} for each in (WEATHER, CLOCK)]
RESPONSE_TOOLS = [{"type": "function", **each} for each in (WEATHER, CLOCK)]


def client_of(http, strict=True):
    where = {"base_url": f"{http.url}/v1", "api_key": "unused", "timeout": 60, "max_retries": 0}
    transport = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(**where, http_client=transport, _strict_response_validation=strict)


def user(text):
    return [{"role": "user", "content": text}]


def saying(text):
    return user(say(text))


def frames(response):
    assert response.status_code == 200, response.text
    lines = response.text.split("\n")
    assert not [line for line in lines if line.startswith(("id:", "retry:"))]
    data = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    return [each if each == "[DONE]" else json.loads(each) for each in data]


def response_events(response):
    events = frames(response)
    for event in events:
        EVENT.validate_python(event, strict=True)
        # Where the two contradict each other, a client that sends no header gets OpenAI's form.
        check_open_event(restate_event(event))
    return events


def check_open_event(event):
    OPEN_EVENTS[event["type"]].model_validate_json(json.dumps(event), strict=True)


def job_id(shown):
    return f"job_{shown.id[-40:]}"


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]
