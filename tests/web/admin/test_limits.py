"""A key's budget and its list of models, in every dialect."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from benchmarks.rig import wait_for
from tests.batching import batch_of, create, each_once, ended, lines_of
from tests.command_line import finished, started, tokenspool
from tokenspool.units import DAY

CHAT = [{"role": "user", "content": "a"}]
ROUTES = {
    "/v1/jobs": {"prompt": "a", "max_tokens": 2},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 2},
    "/v1/completions": {"prompt": "a", "max_tokens": 2},
    "/v1/responses": {"input": "a", "max_output_tokens": 2},
    "/v1/messages": {"messages": CHAT, "max_tokens": 2},
    "/api/chat": {"messages": CHAT, "stream": False, "options": {"num_predict": 2}},
    "/api/generate": {"prompt": "a", "stream": False, "options": {"num_predict": 2}},
    "/v2/models/scripted/generate": {"text_input": "a", "max_tokens": 2},
    "/v1/embeddings": {"input": ["a", "bc"]},
    "/api/embed": {"input": "a"},
    "/v1/rerank": {"query": "a", "documents": ["a", "b"]},
}


@pytest.fixture(scope="module")
def models(locked):
    """Each route's model. `spare` generates too, and is not the default."""
    locked.admin.post("/v1/default_model", json={"model": "scripted"}).raise_for_status()
    for name, task in [("org/spare", "generate"), ("embed", "embed"), ("rerank", "rerank")]:
        locked.scripted_worker("--name", name, "--task", task)
    wait_for(lambda: len(locked.admin.workers()) == 4)
    return {
        path: next((m for m in ("embed", "rerank") if m in path), "scripted") for path in ROUTES
    }


def ask(http, path, model):
    return http.post(path, json=ROUTES[path] | ({} if "/v2/" in path else {"model": model}))


def today(http):
    return http.get("/v1/keys/current").json()["today"]


def test_every_route_is_counted_and_keeps_to_the_budget_and_the_list(user, models):
    counted, spent, listed = user(), user(tokens_per_day=0), user(models=["spare"])
    for path, model in models.items():
        ask(counted, path, model).raise_for_status()
        for http, cause in [(spent, "tokens a day"), (listed, "only these models: spare")]:
            refused = ask(http, path, model)
            assert (refused.status_code, cause in refused.text) == (403, True), path
    wait_for(lambda: not counted.get("/v1/jobs?status=queued,running").json()["data"])
    rows = counted.get("/v1/usage").json()["data"]
    assert {row["model"]: row["jobs"] for row in rows} == {"scripted": 8, "embed": 2, "rerank": 1}
    assert all(row["prompt_tokens"] for row in rows)
    total = sum(row["prompt_tokens"] + row["completion_tokens"] for row in rows)
    assert today(counted)["used_tokens"] == total


def test_a_key_is_shown_only_its_models_and_has_a_default_among_them(user, models):
    ann = user(models=["embed", "spare"])
    listed = ann.get("/v1/models").json()["data"]
    assert [(each["id"], each["default"]) for each in listed] == [
        ("org/spare", True),
        ("embed", True),
    ]
    assert len(ann.get("/api/tags").json()["models"]) == 2
    assert ann.run("a", max_tokens=1)["model"] == "org/spare"
    assert user(models=["spare", "scripted"]).run("a", max_tokens=1)["model"] == "scripted"
    batch = ended(
        ann, create(ann, lines_of([ROUTES["/v1/jobs"], {"prompt": "a", "model": "scripted"}]))
    )
    [done], [refused] = each_once(ann, batch, 2)
    assert (done["response"]["body"]["model"], refused["error"]["code"]) == (
        "org/spare",
        "model_not_allowed",
    )
    assert "None of them" in user(models=["gone"]).post("/v1/jobs", json={"prompt": "a"}).text


@pytest.mark.parametrize("path", ["/v1/status", "/v1/workers", "/metrics"])
def test_a_key_is_shown_the_work_of_only_its_models(user, models, path):
    def named(http):
        text = http.get(path).raise_for_status().text
        return set(re.findall(r'model(?:=|": ?)"([^"]+)"', text))

    assert named(user(models=["spare", "gone"])) == {"org/spare"}
    assert named(user(models=["gone"])) == set()
    assert named(user()) == {"scripted", "org/spare", "embed", "rerank"}


@pytest.mark.parametrize("max_tokens", [30, None])
def test_requests_that_come_together_stay_within_the_budget(user, max_tokens):
    ann, body = user(tokens_per_day=200), {"prompt": "a", "max_tokens": max_tokens}
    with ThreadPoolExecutor(20) as pool:
        answers = list(pool.map(lambda _: ann.post("/v1/jobs", json=body), range(20)))
    jobs = [ann.result(each.json()["id"]) for each in answers if each.status_code == 202]
    assert {each.status_code for each in answers} <= {202, 403, 429}
    used = sum(job["usage"]["prompt_tokens"] + job["usage"]["completion_tokens"] for job in jobs)
    assert 0 < used == today(ann)["used_tokens"] == 200 - today(ann)["left_tokens"] <= 200


def test_an_answer_ends_at_the_budget_and_openais_client_is_then_refused_without_a_retry(user):
    ann, sent = user(tokens_per_day=300), []
    ann.event_hooks["request"].append(sent.append)
    client = openai.OpenAI(base_url=f"{ann.url}/v1", api_key=ann.secret, http_client=ann)
    answer = client.chat.completions.create(model="scripted", messages=CHAT)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (300, "length")
    with pytest.raises(openai.PermissionDeniedError, match="starts again at") as refusal:
        client.chat.completions.create(model="scripted", messages=CHAT)
    assert (refusal.value.code, len(sent)) == ("budget_exceeded", 2)


def test_a_batch_waits_for_the_next_day_with_its_window_and_cuts_no_answer(locked, user):
    ann, redis = user(tokens_per_day=200), locked.server.client
    bodies = [{"prompt": [1, 2], "max_tokens": most} for most in (500, 98, None)]
    batch_id = create(ann, lines_of(bodies))
    waiting = wait_for(lambda: (batch := batch_of(ann, batch_id))["waiting_reason"] and batch)
    assert waiting["waiting_reason"]["resumes_at"] == today(ann)["resets_at"]
    assert 100 < today(ann)["used_tokens"] <= 200  # The last line began, and was cut short.
    # As if it had waited for a day.
    redis.hincrby(f"tokenspool:batch:{batch_id}", "waited_at", -1000 * DAY)
    redis.hset(f"tokenspool:usage:{ann.key.id}", "day", 0)
    answers, [too_long] = each_once(ann, batch := ended(ann, batch_id), 3)
    assert [each["response"]["body"]["usage"]["completion_tokens"] for each in answers] == [98, 198]
    assert (too_long["error"]["code"], batch["waiting_reason"]) == ("budget_exceeded", None)
    assert batch["expires_at"] >= batch["created_at"] + 2 * DAY


@pytest.mark.slow
def test_the_window_of_a_batch_that_waits_runs_on_once_its_key_has_expired(locked, user):
    ann, redis = user(tokens_per_day=100), locked.server.client
    batch_id = create(ann, lines_of([{"prompt": [1, 2], "max_tokens": 90}] * 2))
    wait_for(lambda: redis.hget(f"tokenspool:batch:{batch_id}", "waited_at"))
    locked.keys.update(ann.key, expires_at=1)
    wait_for(lambda: not redis.hget(f"tokenspool:batch:{batch_id}", "waited_at"))
    redis.hincrby(f"tokenspool:batch:{batch_id}", "deadline", -1000 * DAY)
    batch = ended(locked.admin, batch_id)
    assert (batch["status"], batch["request_counts"]["completed"]) == ("expired", 1)


@pytest.mark.slow
def test_the_commands_say_that_a_batch_waits_and_show_its_usage(locked, user, tmp_path):
    ann = user(tokens_per_day=0)
    (rows := tmp_path / "rows.csv").write_text("prompt\na\nb\n")
    signed, out = ("--api-key", ann.secret), ("--out", tmp_path / "out.csv", "--max-tokens", 3)
    with started(ann.url, "batch", rows, *out, *signed) as batch:
        assert any(b"when the budget is raised" in line for line in batch.stderr)
        locked.keys.update(ann.key, tokens_per_day=1000)
        assert finished(batch).returncode == 0
    [row] = json.loads(tokenspool(ann.url, "usage", "--json", *signed).stdout)["data"]
    table, as_csv = (tokenspool(ann.url, "usage", *how, *signed) for how in ([], ["--csv"]))
    assert table.stdout.splitlines()[-1].split()[::4] == ["total", "6"]
    assert "of 1,000 tokens" in table.stderr
    assert as_csv.stdout.splitlines() == [",".join(row), ",".join(map(str, row.values()))]
