import pytest
from openai.types import Completion

from tests.scripted_worker import TOKENIZER, say, undisturbed
from tests.web.dialects.openai.clients import client_of, refusal

PATH = "/v1/completions"
# The openai package marks the whole route so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.mark.parametrize("as_ids", [False, True])
def test_prompts_come_one_or_several_as_text_or_token_ids(http, as_ids):
    texts = ["the cat", "a dog"]
    prompts = [TOKENIZER.encode(text).ids for text in texts] if as_ids else texts
    one = Completion.model_validate(
        http.post(PATH, json={"prompt": prompts[0]}).json(), strict=True
    )
    assert one.choices[0].text == undisturbed("the cat", 16)
    several = http.post(PATH, json={"prompt": prompts, "n": 2, "max_tokens": 3}).json()
    choices = Completion.model_validate(several, strict=True).choices
    assert [(c.index, c.text) for c in choices] == [
        (i, undisturbed(texts[i // 2], 3)) for i in range(4)
    ]
    assert several["usage"]["prompt_tokens"] == sum(len(TOKENIZER.encode(t).ids) for t in texts)


def test_a_stream_gives_the_echo_the_text_and_the_usage(http):
    prompt = say("é\n\nST")
    asked = {
        "prompt": prompt,
        "echo": True,
        "stop": "STOP",
        "stream_options": {"include_usage": True},
    }
    # The package's type has no room for the null finish_reason that OpenAI's own chunks have.
    with client_of(http, strict=False) as client:
        *chunks, usage = client.completions.create(model="scripted", stream=True, **asked)
    assert "".join(chunk.choices[0].text for chunk in chunks) == prompt + "é\n\nST"
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert usage.usage.completion_tokens == len(chunks) - 2


def test_each_token_has_its_offset_and_is_among_its_alternatives(client):
    [choice] = client.completions.create(model="scripted", prompt="a", logprobs=2).choices
    table = choice.logprobs
    assert "".join(table.tokens) == choice.text
    for token, offset, top in zip(table.tokens, table.text_offset, table.top_logprobs, strict=True):
        assert choice.text.startswith(token, offset)
        assert token in top


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": ["a", ""]}, "prompt[1]"),
        ({"prompt": [[1], [10**7]]}, "prompt"),
        ({"prompt": ["a"] * 100, "n": 100}, "prompt"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"suffix": "x"}, "suffix"),
        ({"best_of": 3}, "best_of"),
    ],
)
def test_what_cannot_be_honoured_is_a_400_that_names_the_field(http, fields, param):
    assert refusal(http.post(PATH, json={"prompt": "a"} | fields))["param"] == param


@pytest.mark.parametrize("stop", [" the cat sat", "é the d", "unseen"])
def test_a_token_keeps_its_offset_while_a_possible_stop_string_is_held(client, stop):
    text = "1 é the cat said the cat"
    asked = {"model": "scripted", "prompt": say(text), "logprobs": 0, "max_tokens": 40}
    [choice] = client.completions.create(**asked, stop=stop).choices
    starts = [start for start, _ in TOKENIZER.encode(text).offsets[1:]]
    assert (choice.text, choice.logprobs.text_offset) == (text, [*starts, len(text)])
