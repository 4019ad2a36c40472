import pytest

from tests.batching import create, each_once, ended, lines_of
from tokenspool.tasks.batches.files import CHUNK_BYTES
from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.web.http.request.errors import ApiError
from tokenspool.web.submit.answer_limits import within_answer_limits

CHAT = {"messages": [{"role": "user", "content": "hi"}], "logprobs": True, "top_logprobs": 20}
TOO_LARGE = CHAT | {"n": 128, "max_tokens": 8000}


def jobs(count, max_tokens, prompt=1, **fields):
    return [NewJob(JobSpec([1] * prompt, max_tokens, **fields), 60)] * count


@pytest.mark.parametrize(
    "asked",
    [
        jobs(16, 800, logprobs=20),
        jobs(1, 131_072, logprobs=20),
        jobs(2048, 8192),
        jobs(128, 1, prompt=8192, logprobs=1, prompt_logprobs=True),
    ],
)
def test_what_users_really_ask_for_is_left_as_it_is(asked):
    assert within_answer_limits(asked) == asked


@pytest.mark.parametrize(
    ("asked", "numbers"),
    [
        (jobs(2048, 10_000), "20,480,000 tokens, and the limit is 20,000,000"),
        (jobs(128, 8000, logprobs=20), "21,504,000 logprobs, and the limit is 5,000,000"),
        (jobs(1, 1, prompt=50_000, logprobs=20, prompt_logprobs=True), "for one prompt"),
        (jobs(64, 1, prompt=8000, logprobs=20, prompt_logprobs=True), "10,753,344 logprobs"),
        (jobs(128, 8000, logprobs=20, is_open_ended=True, min_tokens=7000), "18,816,000"),
    ],
)
def test_an_answer_that_could_be_too_large_is_refused_with_the_numbers(asked, numbers):
    with pytest.raises(ApiError, match=numbers):
        within_answer_limits(asked)


def test_jobs_without_max_tokens_share_the_limit_and_show_it():
    kept = within_answer_limits(jobs(8, 131_072, logprobs=20, is_open_ended=True))
    assert {(job.spec.max_tokens, job.request["max_tokens"]) for job in kept} == {(29_761, 29_761)}


def test_a_call_and_a_batch_line_have_the_same_limit_and_the_same_long_answer(http):
    long, path = CHAT | {"n": 3, "max_tokens": 140}, "/v1/chat/completions"
    assert http.post(path, json=TOO_LARGE).json()["error"]["code"] == "answer_too_large"
    direct = http.post(path, json=long)
    assert len(direct.content) > CHUNK_BYTES
    choices = direct.json()["choices"]
    assert [len(each["logprobs"]["content"]) for each in choices] == [140] * 3
    batch = ended(http, create(http, lines_of([TOO_LARGE, long]), path))
    [output], [error] = each_once(http, batch, 2)
    assert error["error"]["code"] == "answer_too_large"
    assert output["response"]["body"]["choices"] == choices
