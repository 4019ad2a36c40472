import openai
import pytest
from openai.types.responses import Response, ResponseItemList
from openresponses_types.types import ResponseResource

from tests.scripted_worker import say, undisturbed
from tests.web.dialects.openai.clients import (
    RESPONSE_TOOLS,
    check_open_event,
    frames,
    job_id,
    refusal,
    response_events,
    user,
)
from tokenspool.tasks.redis.client import key
from tokenspool.tasks.start import connect

PATH = "/v1/responses"


def test_a_response_is_the_same_when_made_streamed_and_retrieved(client, http):
    body = {"input": say("é ok"), "instructions": "Be brief.", "metadata": {"a": "b"}}
    made = http.post(PATH, json=body)
    shown = Response.model_validate(made.json(), strict=True)
    assert (shown.output_text, shown.status, shown.metadata) == ("é ok", "completed", {"a": "b"})
    assert made.headers["X-Job-Id"] == job_id(shown)
    assert shown.usage.output_tokens == http.job(job_id(shown))["usage"]["completion_tokens"]
    assert client.responses.retrieve(shown.id).to_dict() == made.json()

    events = response_events(http.get(f"{PATH}/{shown.id}?stream=true"))
    assert [each["type"].removeprefix("response.") for each in events] == [
        *("created", "output_item.added", "content_part.added", *["output_text.delta"] * 3),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    assert events[0]["response"]["output"] == []
    assert events[-1]["response"] == made.json()


def test_a_background_stream_resumes_after_every_event(client):
    asked = {"model": "scripted", "input": say("é a 🙂") + "[pace:0.01]", "background": True}
    live = [each.to_dict() for each in client.responses.create(**asked, stream=True)]
    response_id = live[0]["response"]["id"]
    for after in range(len(live)):
        resumed = client.responses.retrieve(response_id, stream=True, starting_after=after)
        assert [each.to_dict() for each in resumed] == live[after + 1 :]
        with client.responses.stream(response_id=response_id, starting_after=after) as stream:
            assert [each.sequence_number for each in stream] == list(range(after + 1, len(live)))
            assert stream.get_final_response().output_text == "é a 🙂"
    with pytest.raises(openai.APIError, match="the last event is"):
        list(client.responses.retrieve(response_id, stream=True, starting_after=len(live)))


def test_a_background_response_outlives_its_reader_and_can_be_cancelled(client, http):
    started = client.responses.create(model="scripted", input="[hold:2]", background=True)
    assert (started.status, started.output) == ("queued", [])
    with client.responses.retrieve(started.id, stream=True) as stream:
        next(each for each in stream if each.type == "response.output_text.delta")
    http.until_tokens(job_id(started), 2)
    running = client.responses.retrieve(started.id)
    assert (running.status, running.output_text) == (
        "in_progress",
        http.job(job_id(started))["text"],
    )
    early = http.post(PATH, json={"input": "a", "previous_response_id": started.id})
    assert refusal(early)["param"] == "previous_response_id"

    cancelled = client.responses.cancel(started.id)
    assert (cancelled.status, cancelled.output_text) == ("cancelled", running.output_text)
    assert client.responses.cancel(started.id) == cancelled
    events = response_events(http.get(f"{PATH}/{started.id}?stream=true"))
    assert (events[-1]["type"], events[-1]["response"]) == (
        "response.incomplete",
        cancelled.to_dict(),
    )
    assert not [each for each in events if each["type"].endswith(".done")]


@pytest.mark.parametrize(
    ("text", "status", "field", "value"),
    [
        ("a", "incomplete", "incomplete_details", "max_output_tokens"),
        ("[fail:2]", "failed", "error", "as scripted"),
        ("[fail:0]", "failed", "error", "as scripted"),
        (say(""), "completed", "output", "output_text"),
    ],
)
def test_each_kind_of_end_has_its_event(http, text, status, field, value):
    body = {"input": text, "max_output_tokens": 5}
    last = response_events(http.post(PATH, json=body | {"stream": True}))[-1]
    assert last["type"] == f"response.{status}"
    for shown in (last["response"], http.post(PATH, json=body).json()):
        assert Response.model_validate(shown, strict=True).status == status
        assert value in str(shown[field])


def test_a_conversation_goes_on_without_the_earlier_instructions(client, http):
    create = client.responses.create
    first = create(model="scripted", input="one", instructions="old", max_output_tokens=2)
    second = create(
        model="scripted", input="two", previous_response_id=first.id, max_output_tokens=2
    )
    client.responses.delete(first.id)
    third = create(
        model="scripted",
        input="three",
        instructions="new",
        previous_response_id=second.id,
        max_output_tokens=8,
    )
    turns = [("system", "new"), ("user", "one"), ("assistant", first.output_text), ("user", "two")]
    turns += [("assistant", second.output_text), ("user", "three")]
    prompt = "".join(f"{role}\n{text}\n" for role, text in turns) + "assistant\n"
    assert third.output_text == undisturbed(prompt, 8)

    paged = client.responses.input_items.list(third.id, limit=2)
    assert [(each.role, each.content[0].text) for each in paged] == turns[:0:-1]
    ResponseItemList.model_validate(http.get(f"{PATH}/{third.id}/input_items").json(), strict=True)


def test_each_response_of_a_chain_stores_no_more_than_the_one_before(http):
    def stored_bytes(response):
        with connect(http.redis_url).commands() as redis:
            names = [key(kind, f"job_{response['id'][-40:]}") for kind in ("job", "link")]
            return sum(len(value) for name in names for value in redis.hvals(name))

    chain = [{"id": None}]
    for _ in range(12):
        body = {"input": "x" * 300, "previous_response_id": chain[-1]["id"], "max_output_tokens": 1}
        chain.append(http.post(PATH, json=body).json())
    assert chain[-1]["usage"]["input_tokens"] > 3600
    # A takeover adds some bytes. The nine turns between them would add thousands.
    assert stored_bytes(chain[-1]) < stored_bytes(chain[3]) + 1000


def test_a_reference_stands_for_an_item_of_a_stored_response(families, families_client):
    create, count = families_client.responses.create, families_client.responses.input_tokens.count
    first = create(model="thinker", input=say("hm</think>Yes."))
    [asked] = families_client.responses.input_items.list(first.id)
    whole = [each.to_dict() for each in (asked, *first.output)]
    references = [{"id": asked.id}, *({"type": "item_reference", "id": o.id} for o in first.output)]
    second = create(model="thinker", input=[*references, *user("More.")], max_output_tokens=1)
    listed = families_client.responses.input_items.list(second.id, order="asc")
    assert [each.to_dict() for each in listed][:-1] == whole
    counted = count(model="thinker", input=[*whole, *user("More.")])
    chained = count(model="thinker", input="More.", previous_response_id=first.id)
    assert counted.input_tokens == chained.input_tokens == second.usage.input_tokens

    families_client.responses.delete(first.id)
    for gone in (asked.id, f"{second.output[0].id}9", "x"):
        error = refusal(
            families.post(PATH, json={"model": "thinker", "input": [{"id": gone}]}), 404
        )
        assert (error["code"], error["param"]) == ("item_not_found", "input[0].id")


@pytest.mark.parametrize(
    "fields",
    [
        {
            "input": say(
                '<think>a</think>b<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
            ),
            "tools": RESPONSE_TOOLS,
            "reasoning": {"effort": "minimal"},
            "top_logprobs": 1,
        },
        {
            "input": say("{}"),
            "text": {"format": {"type": "json_schema", "schema": {"type": "object"}}},
        },
        {"input": "[fail:1]", "background": True, "service_tier": "flex", "prompt_cache_key": "k"},
        {"input": "a", "max_output_tokens": 1, "truncation": "auto"},
    ],
)
def test_a_client_of_open_responses_gets_bodies_and_events_of_that_specification(families, fields):
    body, headers = {"model": "hermes", **fields}, {"OpenResponses-Version": "latest"}
    *events, done = frames(families.post(PATH, json=body | {"stream": True}, headers=headers))
    assert done == "[DONE]"
    for event in events:
        check_open_event(event)
    last = events[-1]["response"]
    assert bool(last["completed_at"]) == (last["status"] == "completed")
    assert families.get(f"{PATH}/{last['id']}", headers=headers).json() == last
    made = families.post(PATH, json=body, headers=headers)
    ResponseResource.model_validate_json(made.content, strict=True)
    families.result(made.headers["X-Job-Id"])


def test_what_is_deleted_unstored_or_no_response_is_a_404(client, http):
    deleted = client.responses.create(model="scripted", input="[hold:1]", background=True)
    client.responses.delete(deleted.id)
    assert http.get(f"/v1/jobs/{job_id(deleted)}").status_code == 404
    unstored = client.responses.create(model="scripted", input=say("ok"), store=False)
    job = http.job(job_id(unstored))
    assert unstored.output_text == "ok"
    assert job["expires_at"] - job["finished_at"] < 61
    other = http.run("a", max_tokens=1)["id"]
    for absent in (deleted.id, unstored.id, other, other.replace("job_", "resp_"), "resp_"):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(absent)
        with pytest.raises(openai.NotFoundError, match="There is no response") as raised:
            client.responses.create(model="scripted", input="a", previous_response_id=absent)
        assert raised.value.code == "previous_response_not_found"


def test_deleting_a_response_ends_its_stream(client):
    stream = client.responses.create(
        model="scripted", input="[hold:1]", background=True, stream=True
    )
    client.responses.delete(next(stream).response.id)
    try:
        last = list(stream)[-1].response.status
    except openai.APIError as error:
        last = error.code
    # A delete cancels first, and a live reader may hear of that.
    assert last in ("cancelled", "job_not_found")


def test_log_probabilities_cover_every_byte_of_the_text(http):
    body = {"input": say("é a"), "top_logprobs": 2, "stream": True}
    [item] = response_events(http.post(PATH, json=body))[-1]["response"]["output"]
    entries = item["content"][0]["logprobs"]
    assert bytes(byte for each in entries for byte in each["bytes"]).decode() == "é a"
    assert {len(each["top_logprobs"]) for each in entries} == {2}


def test_an_idempotency_key_gives_the_same_background_response(http):
    body, key = {"input": say("ok"), "background": True}, {"Idempotency-Key": "response"}
    first = http.post(PATH, json=body, headers=key)
    http.result(first.headers["X-Job-Id"])
    again = http.post(PATH, json=body, headers=key).json()
    assert (again["id"], again["status"]) == (first.json()["id"], "completed")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]"),
        ({"input": user([{"type": "input_image"}])}, "input[0].content[0]"),
        ({"tools": [{"name": "weather"}]}, "tools[0].type"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"truncation": "middle"}, "truncation"),
        ({"background": True, "store": False}, "store"),
        ({"input": "x" * 9000, "max_output_tokens": 9000}, "input"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format"),
    ],
)
def test_what_cannot_be_honoured_is_a_400_that_names_the_field(http, fields, param):
    assert refusal(http.post(PATH, json={"input": "a"} | fields))["param"] == param
