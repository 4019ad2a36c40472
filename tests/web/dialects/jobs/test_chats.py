import json

import pytest

from tests.deployment import logged
from tests.scripted_worker import say
from tests.web.dialects.openai.clients import CHAT_TOOLS, refusal, saying, user

TURN = (
    "<think>\nhm\n</think>\n\nWait.\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
)


def test_a_job_has_the_message_and_the_deltas_of_a_chat_completion(families):
    body = {"model": "hermes", "messages": saying(TURN), "tools": CHAT_TOOLS}
    completion = families.post("/v1/chat/completions", json=body)
    [choice], twin = completion.json()["choices"], families.job(completion.headers["X-Job-Id"])
    assert twin["message"] | {"refusal": None} == choice["message"]

    job = families.run(**body)
    [call] = job["message"]["tool_calls"]
    assert call["function"] == {"name": "weather", "arguments": '{"city": "Oslo"}'}
    assert (job["message"]["reasoning"], job["message"]["content"]) == ("hm", "Wait.")
    assert (job["text"], job["message_finish_reason"]) == (TURN, "tool_calls")

    def events(after):
        query = {"format": "ndjson", "deltas": "true", "after": after}
        lines = families.get(job["stream_url"], params=query).text.splitlines()
        return logged(map(json.loads, lines))

    whole = events(0)
    assert [{k: v for k, v in e.items() if k != "delta"} for e in whole] == families.events(
        job["id"]
    )
    assert "".join(each["delta"].get("content", "") for each in whole) == "Wait."
    parts = [part["function"] for each in whole for part in each["delta"].get("tool_calls", ())]
    assert "".join(each["arguments"] for each in parts) == call["function"]["arguments"]
    for after in (3, len(whole) - 20, len(whole) - 1):
        assert events(after) == whole[after:]


def test_a_call_that_was_cut_off_is_not_shown_as_a_success(families):
    job = families.run(model="hermes", messages=saying(TURN), tools=CHAT_TOOLS, stop="slo")
    assert (job["finish_reason"], job["message_finish_reason"]) == ("stop", "length")


@pytest.mark.parametrize(
    "fields", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_a_job_gives_the_template_its_variables(families, fields):
    body = {"model": "hermes", "messages": user("a"), "max_tokens": 1}
    usual, changed = (families.run(**body | more)["usage"] for more in ({}, fields))
    assert changed["prompt_tokens"] > usual["prompt_tokens"]


def test_a_schema_alone_binds_the_whole_text_of_a_model_that_thinks(families):
    job = families.run(
        model="thinker", messages=saying("{}"), response_format={"type": "json_object"}
    )
    assert job["message"] == {"role": "assistant", "content": "{}"}


def test_an_earlier_call_may_be_a_bare_name_with_its_arguments(families):
    def count(call):
        chat = [*user("a"), {"role": "assistant", "tool_calls": [call]}, *user("b")]
        return families.run(model="hermes", messages=chat, max_tokens=1)["usage"]["prompt_tokens"]

    bare = {"name": "weather", "arguments": {"city": "Oslo"}}
    assert count(bare) == count({"type": "function", "function": bare})


def test_a_prompt_has_no_message_and_takes_no_field_of_a_chat(http):
    assert http.run(say("a"))["message"] is None
    for name, value in {"tools": CHAT_TOOLS, "truncation": "auto"}.items():
        assert refusal(http.post("/v1/jobs", json={"prompt": "a", name: value}))["param"] == name
