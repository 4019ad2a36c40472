"""Images and other media, in each dialect's own form, for a model that takes only text."""

import pytest

from tests.web.dialects.openai.clients import refusal, user
from tokenspool.web.chat.message import Image
from tokenspool.web.chat.request import ChatMessage
from tokenspool.web.dialects.anthropic.blocks import InputMessage
from tokenspool.web.dialects.openai.responses.items import MessageItem, as_messages

URL, INLINE = "https://example.com/a.png", "data:image/png;base64,AAAA"
IMAGES = [Image("data", "AAAA", "image/png"), Image("url", URL), Image("file", "file-1")]
CHAT = [
    {"type": "image_url", "image_url": {"url": INLINE, "detail": "low"}},
    {"type": "image_url", "image_url": URL},
    {"type": "file", "file": {"file_id": "file-1"}},
]
RESPONSE = [
    {"type": "input_image", **source}
    for source in ({"image_url": INLINE}, {"image_url": URL}, {"file_id": "file-1"})
]
BLOCKS = [
    {"type": "image", "source": source}
    for source in (
        {"type": "base64", "media_type": "image/png", "data": "AAAA"},
        {"type": "url", "url": URL},
        {"type": "file", "file_id": "file-1"},
    )
]
PDF = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
CASES = [
    ("/v1/jobs", CHAT[0], "images"),
    ("/v1/chat/completions", CHAT[0], "images"),
    ("/v1/chat/completions", {"type": "input_audio", "input_audio": {"data": "AA"}}, "audio"),
    ("/v1/responses", RESPONSE[0], "images"),
    ("/v1/responses", {"type": "input_file", "file_url": URL}, "files"),
    ("/v1/messages", BLOCKS[0], "images"),
    ("/v1/messages", PDF, "files"),
]


def result(path, content):
    if path == "/v1/responses":
        return [{"type": "function_call_output", "call_id": "a", "output": content}]
    if path == "/v1/messages":
        return user([{"type": "tool_result", "tool_use_id": "a", "content": content}])
    return [{"role": "tool", "tool_call_id": "a", "content": content}]


def ask(http, path, chat, **more):
    field = "input" if path == "/v1/responses" else "messages"
    return http.post(path, json={field: chat, "max_tokens": 4, **more})


def text_of(http, response):
    """A scripted model's text depends on the whole prompt."""
    assert response.is_success, response.text
    return http.result(response.headers["X-Job-Id"])["text"]


def test_every_dialect_s_images_become_the_same_parts_with_their_sources():
    [chat] = [ChatMessage(role="user", content=CHAT).for_template()]
    [response] = as_messages([MessageItem(role="user", content=RESPONSE).kept()])
    [message] = InputMessage(role="user", content=BLOCKS).for_template()
    assert chat["content"] == response["content"] == message["content"] == IMAGES


@pytest.mark.parametrize(("path", "part", "kind"), CASES)
def test_media_is_refused_in_the_newest_message_and_is_a_placeholder_elsewhere(
    http, path, part, kind
):
    sent = [{"type": "text", "text": "Look:"}, part]
    shown = f"Look:\n[Left out, since this model takes no {kind}.]"
    assert f"this model takes no {kind}" in refusal(ask(http, path, user(sent)))["message"]
    for chat in (
        lambda content: [*user(content), {"role": "assistant", "content": "No."}, *user("Then?")],
        lambda content: [*user("Fetch it."), *result(path, content)],
    ):
        with_media, with_text = (ask(http, path, chat(each)) for each in (sent, shown))
        assert text_of(http, with_media) == text_of(http, with_text)


def test_a_stored_response_keeps_its_images_and_can_be_followed(http):
    chat = [*user("Fetch it."), *result("/v1/responses", RESPONSE)]
    first = ask(http, "/v1/responses", chat).json()["id"]
    [kept, _] = http.get(f"/v1/responses/{first}/input_items").json()["data"]
    assert kept["output"] == [each | {"detail": "auto"} for each in RESPONSE]
    assert ask(http, "/v1/responses", "More.", previous_response_id=first).is_success


def test_references_to_tools_and_results_of_a_search_are_shown_as_text(http):
    found = {"title": "Tides", "source": URL, "content": [{"type": "text", "text": "At six."}]}
    sent = [{"type": "tool_reference", "tool_name": "clock"}, {"type": "search_result", **found}]
    shown = f"The tool clock is available.\nTides\n{URL}\nAt six."
    path = "/v1/messages"
    with_blocks, with_text = (ask(http, path, result(path, each)) for each in (sent, shown))
    assert text_of(http, with_blocks) == text_of(http, with_text)
