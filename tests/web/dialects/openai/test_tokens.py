import pytest

from tests.scripted_worker import TOKENIZER
from tests.tiny_models import BOS, BOS_ID
from tests.web.dialects.openai.clients import CHAT_TOOLS, refusal, user


@pytest.mark.parametrize("text", ["the cat é 🙂", ""])
def test_a_text_goes_to_tokens_and_back(http, text):
    whole = http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    known = TOKENIZER.encode(text)
    assert whole == {
        "count": len(known.ids),
        "max_model_len": 8192,
        "tokens": known.ids,
        "token_strs": known.tokens,
    }
    bare = http.post("/tokenize", json={"prompt": text, "add_special_tokens": False}).json()
    assert http.post("/detokenize", json={"tokens": bare["tokens"]}).json() == {"prompt": text}


@pytest.mark.parametrize("given", [0, 1, 2])
def test_a_prompt_gets_a_bos_only_if_it_has_none(http, given):
    text, tokens = BOS * given + "a", [BOS_ID] * max(1, given) + [TOKENIZER.token_to_id("a")]
    assert http.post("/tokenize", json={"prompt": text}).json()["tokens"] == tokens
    routes = {"/v1/jobs": "prompt", "/v1/completions": "prompt"}
    for path, field in (routes | {"/v2/models/scripted/generate": "text_input"}).items():
        job_id = http.post(path, json={field: text, "max_tokens": 1}).headers["X-Job-Id"]
        assert http.result(job_id)["usage"]["prompt_tokens"] == len(tokens), path


def test_a_chat_has_the_tokens_of_its_job(families):
    body = {"model": "hermes", "messages": user("a"), "tools": CHAT_TOOLS}
    counted = families.post("/tokenize", json=body).json()
    assert counted["count"] == families.run(**body, max_tokens=1)["usage"]["prompt_tokens"]


def test_a_text_beyond_the_context_is_counted(http):
    assert http.post("/tokenize", json={"prompt": "x" * 9000}).json()["count"] == 9001


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": user("a")}, "prompt"),
        ("/tokenize", {"messages": user("a"), "chat_template": "x"}, "chat_template"),
        ("/detokenize", {"tokens": [2**70]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens[0]"),
    ],
)
def test_a_bad_request_names_its_field(http, path, body, param):
    assert refusal(http.post(path, json=body))["param"] == param
