"""A real worker with a tiny model, through HTTP."""

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from tests.deployment import text_of
from tests.tiny_models import EOS_ID


def test_a_greedy_job_is_what_transformers_generates(tiny_http, tiny_model):
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    prompt = tokenizer.encode("once upon a time").ids
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=80)[0, len(prompt) :].tolist()
    events = tiny_http.events(tiny_http.submit("once upon a time", temperature=0, max_tokens=80))
    assert [event["token_id"] for event in events[:-1]] == expected
    assert text_of(events) == tokenizer.decode(expected)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-7},
        {"temperature": 100},
        {"top_p": 1e-9},
        {"top_p": 0},
        {"min_p": 1},
        {"top_k": 10**30},
        {"seed": -(2**63)},
        {"seed": 2**64 - 1},
        {"repetition_penalty": 0.01},
        {"prompt": "a\x00b"},
    ],
    ids=ascii,
)
def test_an_extreme_value_works(tiny_http, fields):
    job = tiny_http.run(**{"prompt": "once", "max_tokens": 20, "ignore_eos": True} | fields)
    assert (job["status"], job["usage"]["completion_tokens"]) == ("completed", 20)


def test_the_seed_that_a_job_shows_repeats_it(tiny_http):
    first, other = (tiny_http.run("once", max_tokens=30) for _ in range(2))
    assert tiny_http.run(**first["request"])["text"] == first["text"] != other["text"]


def test_eos_is_counted_and_min_tokens_and_ignore_eos_put_it_off(tiny_http):
    def ending(**fields):
        job = tiny_http.run("once", max_tokens=9, logit_bias={EOS_ID: 100}, **fields)
        return job["finish_reason"], job["usage"]["completion_tokens"]

    assert ending() == ("stop", 1)
    assert ending(min_tokens=4) == ("stop", 5)
    assert ending(ignore_eos=True) == ("length", 9)


def test_a_repeated_prompt_is_reported_as_cached(tiny_http):
    usages = [tiny_http.run([9] * 50, max_tokens=1)["usage"] for _ in range(2)]
    assert [usage["cached_tokens"] for usage in usages] == [0, 48]
