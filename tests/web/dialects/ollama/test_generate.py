from dataclasses import replace

import pytest

from tests.scripted_worker import TOKENIZER, say, scripted_model, undisturbed
from tests.tiny_models import BOS, byte_level_tokenizer
from tests.web.dialects.ollama.clients import lines, refusal
from tokenspool.web.dialects.ollama.infill import MARKERS
from tokenspool.web.dialects.ollama.request import OllamaGenerateRequest
from tokenspool.web.http.services.models import ServedModel

FOUR = {"num_predict": 4}
ASSISTANT = "<|im_start|>assistant\n"


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def spelled(tokens):
    return TOKENIZER.decode(tokens, skip_special_tokens=False)


def test_a_prompt_and_its_system_go_through_the_template_and_come_back_as_context(client):
    whole = client.generate("scripted", "a", system="Be brief.", options=FOUR)
    prompt = BOS + turn("system", "Be brief.") + turn("user", "a") + ASSISTANT
    assert spelled(whole.context) == prompt + whole.response
    parts = list(client.generate("scripted", "a", system="Be brief.", options=FOUR, stream=True))
    assert "".join(part.response for part in parts) == whole.response
    assert [part.context for part in parts] == [None] * 4 + [whole.context]


def test_a_context_goes_before_the_next_prompt_with_one_bos(client):
    first = client.generate("scripted", "a", options=FOUR)
    second = client.generate("scripted", "b", context=first.context, options=FOUR)
    added = turn("user", "b") + ASSISTANT + second.response
    assert spelled(second.context) == spelled(first.context) + added


def test_a_context_that_is_too_long_loses_its_start(http):
    body = {"prompt": "a", "context": [70] * 9000 + [71], "stream": False, "options": FOUR}
    answer = http.post("/api/generate", json=body).json()
    assert (answer["truncated"], len(answer["context"]), answer["eval_count"]) == (True, 8192, 4)
    assert spelled(answer["context"]).startswith(BOS)
    assert 71 in answer["context"]
    assert "8192" in refusal(http.post("/api/generate", json=body | {"truncate": False}))


def test_raw_takes_the_prompt_as_it_is_and_gives_no_context(http, client):
    raw = client.generate("scripted", "a", raw=True, options=FOUR)
    assert (raw.response, raw.context) == (undisturbed("a", 4), None)
    plain = client.generate("scripted", "a", template="{{ .Prompt }}", options=FOUR)
    assert plain.response == raw.response


def test_the_empty_fields_that_gos_client_sends_are_as_good_as_absent(http):
    body = dict.fromkeys(("suffix", "system", "template", "format"), "") | {"options": {}}
    *_, last = lines(http.post("/api/generate", json=body | {"prompt": say("a")}))
    assert last["done_reason"] == "stop"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"raw": True, "system": "a"}, "raw does not go with system"),
        ({"raw": True, "context": [5]}, "raw does not go with context"),
        ({"raw": True, "images": ["YQ=="]}, "raw does not go with images"),
        ({"images": ["YQ=="]}, "takes no images"),
        ({"template": "{{ .System }}"}, "template is not supported"),
        ({"suffix": "b"}, "scripted does not support insert"),
        ({"context": [10**6]}, "context: token id"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(http, fields, words):
    assert words in refusal(http.post("/api/generate", json={"prompt": "a"} | fields))


@pytest.mark.parametrize("markers", MARKERS)
def test_a_suffix_goes_between_the_models_own_markers_and_text_cannot_spell_one(markers):
    tokenizer, model = byte_level_tokenizer(), scripted_model()
    tokenizer.add_special_tokens(list(markers))
    model = replace(model, identity=replace(model.identity, tokenizer=tokenizer.to_str()))
    asked = OllamaGenerateRequest(prompt=f"a{markers[2]}", suffix="b")
    prompt = asked.plan(ServedModel("", model, 100), "").prompt
    expected = f"{BOS}{markers[0]}a{markers[2]}{markers[1]}b{markers[2]}"
    assert tokenizer.decode(prompt, skip_special_tokens=False) == expected
    assert prompt.count(tokenizer.token_to_id(markers[2])) == 1


def test_a_model_with_no_template_takes_the_prompt_as_it_is():
    model = ServedModel("", scripted_model(template=None), 100)
    assert spelled(OllamaGenerateRequest(prompt="a").plan(model, "").prompt) == f"{BOS}a"


@pytest.mark.parametrize(
    "field", [{"thinking_token_budget": 0}, {"chat_template_kwargs": {"a": 1}}]
)
def test_raw_refuses_the_fields_that_only_a_chat_template_would_honour(http, field):
    answer = http.post("/api/generate", json={"prompt": "a", "raw": True, **field})
    assert f"raw does not go with {next(iter(field))}" in refusal(answer)
