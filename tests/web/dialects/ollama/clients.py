"""The ollama package as a client, and reading its API's answers as they are on the wire."""

import json

import ollama


def client_of(http, **options):
    return ollama.Client(http.url, timeout=60, trust_env=False, **options)


def lines(response):
    assert response.status_code == 200, response.text
    assert response.headers["Content-Type"] == "application/x-ndjson"
    return [json.loads(line) for line in response.text.splitlines()]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    [(name, message)] = response.json().items()
    assert (name, type(message)) == ("error", str)
    return message


def job_of(http, response):
    assert response.status_code == 200, response.text
    return http.job(response.headers["X-Job-Id"])


def both_ways(client, model, messages, **asked):
    """A chat's answer, after checking that its stream adds up to the same."""
    whole = client.chat(model, messages, **asked)
    parts = list(client.chat(model, messages, stream=True, **asked))
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    for name in ("content", "thinking"):
        assert "".join(p.message.get(name) or "" for p in parts) == (whole.message.get(name) or "")
    calls = [call for part in parts for call in part.message.tool_calls or ()]
    assert calls == (whole.message.tool_calls or [])
    assert [each for part in parts for each in part.logprobs or ()] == (whole.logprobs or [])
    for name in ("done_reason", "prompt_eval_count", "eval_count"):
        assert parts[-1][name] == whole[name]
    return whole
