import json
from datetime import datetime

import ollama
import pytest

from benchmarks.rig import wait_for
from tests.scripted_worker import say
from tests.web.dialects.ollama.clients import both_ways, client_of, job_of, lines, refusal
from tests.web.dialects.openai.clients import CHAT_TOOLS, saying, user

CALLS = (
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
)
THOUGHT = "<think>\nhm\n</think>\n\nYes."
FOUR = {"num_predict": 4}


def chat(http, messages, **fields):
    body = {"messages": messages, "stream": False, "options": FOUR} | fields
    return http.post("/api/chat", json=body)


def as_openai_answers(http, messages, **fields):
    """A scripted model's words are a hash of its prompt, so equal answers show equal prompts."""
    body = {"messages": messages, "max_tokens": 4, **fields}
    return http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]


@pytest.fixture
def tool_client(families):
    with client_of(families) as made:
        yield made


def test_the_package_gets_the_answer_that_other_dialects_give(http, client):
    messages = [{"role": "system", "content": "Be brief."}, *user("hello")]
    answer = both_ways(client, "scripted:latest", messages, options=FOUR)
    assert answer.message.content == as_openai_answers(http, messages)
    assert (answer.model, answer.done_reason, answer.eval_count) == ("scripted:latest", "length", 4)
    assert both_ways(client, "scripted", saying("Hé 🙂")).message.content == "Hé 🙂"


def test_a_bare_request_streams_a_line_for_each_token_and_names_its_job(http):
    body = {"messages": user("a"), "options": FOUR, "format": None, "tools": None, "think": None}
    response = http.post("/api/chat", content=json.dumps(body))
    *tokens, last = lines(response)
    job = job_of(http, response)
    assert [list(each) for each in tokens] == [["model", "created_at", "message", "done"]] * 4
    assert "".join(each["message"]["content"] for each in tokens) == job["text"]
    assert (last["model"], last["message"]) == ("scripted", {"role": "assistant", "content": ""})
    assert last["prompt_eval_count"] == job["usage"]["prompt_tokens"]
    assert datetime.fromisoformat(last["created_at"]).timestamp() >= job["created_at"]
    assert '"done":true' in response.text
    assert "X-Ignored-Fields" not in response.headers


def test_the_durations_are_nanoseconds_that_add_up_and_are_never_zero(client):
    slow = client.chat("scripted", user("[read:0.1][pace:0.05]"), options=FOUR)
    assert slow.prompt_eval_duration > 5e7 < slow.eval_duration
    parts = slow.load_duration + slow.prompt_eval_duration + slow.eval_duration
    assert parts == pytest.approx(slow.total_duration, abs=3e6)
    assert client.chat("scripted", user("a"), options={"num_predict": 1}).eval_duration > 0


def test_options_become_the_jobs_sampling(http):
    same = {"temperature": 0, "top_p": 0.5, "top_k": 7, "min_p": 0.25, "seed": 3}
    options = same | {"num_predict": 2.0, "repeat_penalty": 1.25, "repeat_last_n": -1}
    asked = job_of(http, chat(http, user("a"), options=options))["request"]
    assert (same | {"max_tokens": 2, "repetition_penalty": 1.25}).items() <= asked.items()
    options = FOUR | {"seed": -1, "top_k": -5, "repeat_penalty": 1.25, "repeat_last_n": 0}
    asked = job_of(http, chat(http, user("a"), options=options))["request"]
    assert (asked["seed"] >= 0, asked["top_k"], asked["repetition_penalty"]) == (True, 0, 1)


@pytest.mark.parametrize("count", [-1, -2, 0, 10**12, None])
def test_an_endless_num_predict_is_the_rest_of_the_context(http, count):
    job = job_of(http, chat(http, saying("a"), options={"num_predict": count}))
    assert job["request"]["max_tokens"] == 8192 - job["usage"]["prompt_tokens"]


def test_a_stop_string_ends_the_answer_and_is_left_out(client):
    answer = both_ways(client, "scripted", saying("one. two"), options={"stop": [". t", "zz"]})
    assert (answer.message.content, answer.done_reason) == ("one", "stop")


def test_logprobs_come_with_each_token_but_the_end(client):
    answer = both_ways(client, "scripted", saying("ab"), logprobs=True, top_logprobs=2)
    assert [(each.token, len(each.top_logprobs)) for each in answer.logprobs] == [
        ("a", 2),
        ("b", 2),
    ]
    assert (
        both_ways(client, "scripted", saying("a"), logprobs=True).logprobs[0].top_logprobs is None
    )


def test_a_field_that_has_no_effect_is_named_in_a_header(http):
    options = FOUR | {"num_gpu": 1, "low_vram": None, "repeat_penalty": 1.1, "a\nb": 1}
    options |= {"mirostat": 0, "tfs_z": 1, "typical_p": 1.0}
    response = chat(http, user("a"), options=options, temperature=0, keep_alive="5m")
    assert response.headers["X-Ignored-Fields"] == (
        "temperature, options.num_gpu, options.a%0Ab, options.repeat_last_n, keep_alive"
    )
    many = chat(http, user("a"), **{"é" * 99 + str(n): 1 for n in range(900)})
    assert len(many.headers["X-Ignored-Fields"]) < 1100


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"options": {"mirostat": 2}}, "options.mirostat other than 0 is not supported"),
        ({"options": {"typical_p": 0.5}}, "options.typical_p"),
        ({"options": {"repeat_penalty": 1.1, "repeat_last_n": 256}}, "options.repeat_last_n"),
        ({"options": {"temperature": "hot"}}, "options.temperature"),
        ({"options": []}, "options"),
        ({"format": "xml"}, "format"),
        ({"format": {"type": "nothing"}}, "format: the schema cannot be enforced"),
        ({"think": True}, "scripted does not support thinking"),
        ({"keep_alive": "soon"}, "keep_alive: Give seconds"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"_debug_render_only": True}, "_debug_render_only"),
        ({"messages": [{"role": "user", "images": ["YQ=="]}]}, "takes no images"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "messages[0].role"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(http, fields, words):
    assert words in refusal(http.post("/api/chat", json={"messages": user("a")} | fields))


def test_old_turns_are_dropped_to_fit_num_ctx_and_the_answer_says_so(http):
    old = [*user("a " * 100), {"role": "assistant", "content": "b"}]
    messages = [*old, *user("hello")]
    cut = chat(http, messages, options=FOUR | {"num_ctx": 64}).json()
    assert (cut["truncated"], cut["message"]["content"]) == (
        True,
        as_openai_answers(http, messages[2:]),
    )
    assert "truncated" not in chat(http, messages, options=FOUR | {"num_ctx": 10**6}).json()
    assert "num_ctx" in refusal(chat(http, messages, options={"num_ctx": 64}, truncate=False))


def test_a_chat_beyond_the_context_loses_no_turn_if_it_asked_for_more_or_for_no_truncation(http):
    messages = [*user("a " * 9000), {"role": "assistant", "content": "b"}, *user("hello")]
    assert chat(http, messages).json()["truncated"]
    for fields in ({"truncate": False}, {"options": {"num_ctx": 32768}}):
        assert "maximum context length is 8192" in refusal(chat(http, messages, **fields))


def test_a_last_message_of_the_assistants_is_continued(http):
    messages = [*user("a"), {"role": "Assistant", "content": "Once", "images": []}]
    continued = chat(http, messages).json()["message"]["content"]
    messages[1] = {"role": "assistant", "content": "Once"}
    assert continued == as_openai_answers(http, messages, continue_final_message=True)
    empty = chat(http, [*user("a"), {"role": "assistant"}]).json()["message"]["content"]
    assert empty == as_openai_answers(http, user("a"))


def test_a_failed_job_is_an_error_that_the_package_raises_streamed_or_not(client):
    with pytest.raises(ollama.ResponseError, match="as scripted") as raised:
        client.chat("scripted", user("[fail:2]"))
    assert raised.value.status_code == 422
    parts = client.chat("scripted", user("[fail:1]"), stream=True)
    assert next(parts).message.content
    with pytest.raises(ollama.ResponseError, match="as scripted"):
        next(parts)


def test_a_client_that_hangs_up_cancels_its_job(http):
    with http.stream("POST", "/api/chat", json={"messages": user("[hold:1]")}) as response:
        next(response.iter_lines())
    wait_for(lambda: http.job(response.headers["X-Job-Id"])["status"] == "cancelled")


def test_a_retry_with_an_idempotency_key_gets_the_same_job(http):
    asked = {"json": {"messages": user("a"), "options": FOUR}, "headers": {"Idempotency-Key": "ol"}}
    first, second = (http.post("/api/chat", **asked) for _ in range(2))
    assert first.headers["X-Job-Id"] == second.headers["X-Job-Id"]
    assert [each["message"] for each in lines(first)] == [each["message"] for each in lines(second)]


@pytest.mark.slow
def test_tool_calls_come_whole_with_their_arguments_as_objects(families, tool_client):
    messages = saying(f"{THOUGHT}\n{CALLS}")
    answer = both_ways(tool_client, "hermes", messages, tools=CHAT_TOOLS)
    said = answer.message
    assert (said.thinking, said.content, answer.done_reason) == ("hm", "Yes.", "stop")
    called = [(call.function.name, call.function.arguments) for call in said.tool_calls]
    assert called == [("weather", {"city": "Oslo"}), ("clock", {})]
    raw = chat(families, messages, model="hermes", tools=CHAT_TOOLS, options={}).json()["message"]
    assert [call["function"]["index"] for call in raw["tool_calls"]] == [0, 1]
    assert len({call["id"] for call in raw["tool_calls"]}) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("written", "reason"),
    [('{"city": "Os', "length"), ("[1]}\n</tool_call>", "stop"), ("{oops}}\n</tool_call>", "stop")],
)
def test_a_call_that_is_cut_off_or_has_no_object_is_text(tool_client, written, reason):
    messages = saying('<tool_call>\n{"name": "weather", "arguments": ' + written)
    answer = both_ways(tool_client, "hermes", messages, tools=CHAT_TOOLS)
    assert (answer.message.tool_calls, answer.done_reason) == (None, reason)
    assert "weather" in answer.message.content
    assert written[:3] in answer.message.content


@pytest.mark.slow
def test_past_calls_and_their_results_reach_the_template(families, tool_client):
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    called = {"role": "assistant", "tool_calls": [{"function": function}]}
    result = {"role": "tool", "content": "rain"}
    messages = [*user("a"), called, result | {"tool_name": "weather"}]
    answer = tool_client.chat("llama", messages, tools=CHAT_TOOLS[:1], options=FOUR)
    tools = [
        tool.model_dump(exclude_none=True)
        for tool in map(ollama.Tool.model_validate, CHAT_TOOLS[:1])
    ]
    expected = as_openai_answers(families, [*user("a"), called, result], model="llama", tools=tools)
    assert answer.message.content == expected


@pytest.mark.slow
def test_think_false_reaches_the_template_and_hides_what_is_thought_anyway(families, tool_client):
    def counted(think):
        return tool_client.chat("hermes", user("a"), think=think, options=FOUR).prompt_eval_count

    assert counted(None) == counted(True) == counted("high") < counted(False)
    hidden = both_ways(tool_client, "thinker", saying("hm\n</think>\n\nYes."), think=False).message
    assert (hidden.thinking, hidden.content) == (None, "Yes.")
    begun = [*saying("m\n</think>\n\nYes."), {"role": "assistant", "thinking": "h"}]
    continued = tool_client.chat("thinker", begun).message
    assert (continued.thinking, continued.content) == ("m", "Yes.")
    generated = tool_client.generate("hermes", say(THOUGHT))
    assert (generated.thinking, generated.response) == ("hm", "Yes.")


@pytest.mark.slow
def test_a_format_is_enforced_on_a_real_engine(tiny_http):
    schema = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"]}
    schema |= {"additionalProperties": False}
    with client_of(tiny_http) as client:
        assert json.loads(client.chat("tiny", user("a"), format=schema).message.content) == {"a": 7}
        assert json.loads(client.generate("tiny", "a", raw=True, format=schema).response) == {
            "a": 7
        }
        begun = client.generate("tiny", "a", format="json", options={"num_predict": 8})
        assert begun.response.lstrip().startswith("{")
