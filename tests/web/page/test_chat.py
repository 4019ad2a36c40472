import re

import pytest
from playwright.sync_api import expect

from benchmarks.rig import wait_for
from tests.engines.servers import KEY, LlamaServer
from tests.engines.stage import save_model
from tests.scripted_worker import say
from tests.web.page.using import answer, button, newest_job, send, text_of, use_key
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.models.status import Status
from tokenspool.tasks.models.supervision import Supervision
from tokenspool.tasks.start import connect

pytestmark = pytest.mark.slow

SERVER_FAULT = {"status": 500, "json": {"error": {"message": "no", "code": "internal_error"}}}
JOB = re.compile(r"/v1/jobs/job_\w+$")


def roles_sent(site):
    return [each["role"] for each in newest_job(site.http)["request"]["messages"]]


def test_a_double_click_sends_once_and_what_is_shown_is_what_is_sent(site, page):
    page.goto(site.http.url)
    expect(page.locator("#health")).to_have_text("Ready")
    page.get_by_label("Message").fill("[hold:0]")
    button(page, "Send").dblclick()
    expect(answer(page)).to_contain_text("Reading")
    assert newest_job(site.http)["status"] == "running"
    page.locator("h1").click()
    page.keyboard.press("Escape")
    expect(answer(page)).to_contain_text("Stopped")
    first = newest_job(site.http)["id"]
    button(page, "Retry").click()
    expect(answer(page)).to_contain_text("Reading")
    assert (newest_job(site.http)["id"] != first, roles_sent(site)) == (True, ["user"])
    button(page, "Stop").click()
    expect(answer(page)).to_contain_text("Stopped")
    send(page, "Go on")
    wait_for(lambda: roles_sent(site) == ["user", "user"])
    expect(page.locator("#turns .asked")).to_have_text(["[hold:0]", "Go on"])
    site.http.cancel(newest_job(site.http)["id"])


def test_a_draft_and_an_answer_outlast_a_reload_during_a_servers_fault(site, page):
    page.goto(site.http.url)
    send(page, "[hold:3]")
    expect(answer(page)).to_contain_text("3 tokens")
    before = wait_for(
        lambda: text_of(page) == newest_job(site.http)["text"].strip() and text_of(page)
    )
    page.get_by_label("Message").fill("half a thought")
    page.route(JOB, lambda route: route.fulfill(**SERVER_FAULT), times=1)
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("half a thought")
    expect(answer(page).locator(".content")).to_have_text(before)

    page.route("**/cancel", lambda route: route.fulfill(**SERVER_FAULT))
    button(page, "Stop").click()
    expect(answer(page)).to_contain_text("Stopping")
    page.unroute("**/cancel")
    expect(answer(page)).to_contain_text("Stopped")


def test_a_job_whose_submit_was_never_answered_is_stopped_too(site, page):
    def lose_the_answer(route):
        route.fetch()
        route.abort()

    page.goto(site.http.url)
    page.route("**/v1/jobs", lose_the_answer)
    send(page, "[hold:1] unanswered")
    expect(answer(page)).to_contain_text("Trying again")
    button(page, "Stop").click()
    expect(answer(page)).to_contain_text("Stopping")
    page.unroute_all(behavior="wait")
    expect(answer(page)).to_contain_text("Stopped")
    jobs = site.http.get("/v1/jobs?search=unanswered").json()["data"]
    assert [each["status"] for each in jobs] == ["cancelled"]


def test_a_chat_that_outgrows_the_context_can_leave_out_its_oldest_turns(site, page):
    page.goto(site.http.url)
    page.get_by_text("Options").click()
    page.get_by_label("Max tokens").fill("2")
    send(page, "~" * 5000)
    expect(answer(page)).to_contain_text("Cut off")
    page.get_by_label("Max tokens").fill("")
    send(page, "^" * 5000 + say("Fits"))
    expect(page.locator("#chat-error")).to_contain_text("This chat has grown too long")
    expect(button(page, "Start anew")).to_be_visible()
    button(page, "Leave out the oldest turns").click()
    expect(answer(page)).to_contain_text("1 old turn left out")


def test_reasoning_is_folded_away_and_not_sent_back(families, page):
    page.goto(families.url)
    page.get_by_label("Model", exact=True).select_option("thinker")
    send(page, say("Let me see.</think>Four."))
    expect(answer(page)).to_contain_text("Done")
    reasoning = answer(page).get_by_text("Let me see.")
    assert (text_of(page), reasoning.is_visible()) == ("Four.", False)
    answer(page).get_by_text("Reasoning").click()
    expect(reasoning).to_be_visible()
    send(page, "Sure?")
    wait_for(lambda: len(newest_job(families)["request"]["messages"]) == 3)
    assert newest_job(families)["request"]["messages"][1]["content"] == "Four."
    expect(page.locator("#models")).to_contain_text("thinker1 worker · built-in engine")
    families.cancel(newest_job(families)["id"])
    page.reload()
    expect(page.locator(".answer").first.locator("details")).to_contain_text("Let me see.")


def test_a_retry_that_is_refused_or_fails_keeps_the_old_answer(site, page):
    page.goto(site.http.url)
    send(page, say("The first"))
    expect(answer(page)).to_contain_text("Done")
    page.get_by_text("Options").click()
    page.get_by_label("Max tokens").fill("999999")
    button(page, "Retry").click()
    expect(page.locator("#chat-error")).to_contain_text("Max tokens is 999,999")
    expect(answer(page)).to_contain_text("The firstDone")
    expect(page.get_by_label("Message")).to_be_empty()

    page.get_by_label("Max tokens").fill("")
    page.get_by_label("System prompt").fill("[fail:1]")
    button(page, "Retry").click()
    expect(page.locator("#turns .advice")).to_contain_text("This is the earlier answer")
    page.reload()
    expect(answer(page)).to_contain_text("The firstDone")


def test_max_tokens_and_a_full_context_each_name_their_own_cause_and_cure(site, page):
    advice = page.locator("#turns .advice").last
    page.goto(site.http.url)
    page.get_by_text("Options").click()
    page.get_by_label("Max tokens").fill("2")
    send(page, "Hello")
    expect(answer(page)).to_contain_text("Cut off at Max tokens")
    expect(advice).to_contain_text("Raise or empty Max tokens")

    page.get_by_label("Max tokens").fill("9000")
    send(page, "~" * 8050)
    expect(page.locator("#chat-error")).to_have_text(
        "Max tokens is 9,000, but the model's context of 8,192 tokens has no room for so long an"
        " answer."
    )
    expect(page.locator("#cures button:visible")).to_have_count(1)
    button(page, "Send without Max tokens").click()
    expect(answer(page)).to_contain_text("Cut off: the model's context of 8,192 tokens is full")
    expect(advice).to_contain_text("Start a new chat")


def test_an_answer_that_uses_up_the_keys_budget_says_so(deployment, page):
    url = deployment.simple("--api-key", "admin").url
    secret, _ = Keys(connect(deployment.redis_url)).create("alice", tokens_per_day=300)
    page.goto(url)
    use_key(page, secret)
    send(page, "Go on for ever")
    expect(answer(page)).to_contain_text("the key ran out of storage, or of today's tokens")
    send(page, "More")
    expect(page.locator("#chat-error")).to_contain_text("Your key has too few tokens left today")
    button(page, "API key").click()
    expect(page.get_by_role("dialog")).to_contain_text("alice's. It has 0 tokens left today.")


def test_typing_before_the_models_are_listed_keeps_the_chosen_one(families, page):
    page.goto(families.url)
    page.get_by_label("Model", exact=True).select_option("xml")
    held = []
    page.route("**/v1/models?*", lambda route: held.append(route), times=1)
    page.reload()
    page.get_by_label("Message").fill(say("Hi"))
    wait_for(lambda: page.title() and held)[0].continue_()
    expect(page.locator("#ask option")).to_have_count(4)
    page.keyboard.press("Enter")
    expect(answer(page)).to_contain_text("HiDone")
    assert newest_job(families)["model"] == "xml"


def test_a_model_that_has_no_worker_is_unloaded_loading_or_failed_says_so(deployment, page):
    http, note = deployment.simple(), page.locator("#model-note")
    second = deployment.scripted_worker("--name", "second")
    page.goto(http.url)
    page.get_by_label("Model", exact=True).select_option("second")
    second.terminate()
    expect(page.locator("#health")).to_have_text("second has no worker")
    expect(note).to_contain_text("second has no worker")
    page.get_by_label("Message").fill(say("At last"))
    page.get_by_label("Message").press("Enter")
    expect(answer(page)).to_contain_text("No worker serves second")

    supervisor = Supervision(connect(deployment.redis_url))
    for status, said in (
        (Status("failed", "no room"), "second could not be loaded: no room"),
        (Status("downloading", None, 1, 4), "second is downloading (25%)"),
        (Status("unloaded"), "second is not loaded"),
        (Status("loading"), "second is loading"),
    ):
        supervisor.report({"second": status})
        expect(note).to_contain_text(said)
    expect(answer(page)).to_contain_text("It waits for second to be loaded")
    second.start()
    expect(answer(page)).to_contain_text("At lastDone")


def test_a_chat_runs_on_an_outside_engine(deployment, page, tmp_path):
    server = LlamaServer(deployment, save_model(tmp_path))
    deployment.redis()
    http = deployment.client(deployment.api())
    where = ("--engine-url", server.url, "--engine-key", KEY)
    deployment.worker("--engine", "llama-server", *where, "--model", str(server.model))
    page.goto(http.until_ready().url)
    page.get_by_text("Options").click()
    page.get_by_label("Max tokens").fill("8")
    send(page, "Hello")
    expect(button(page, "Retry")).to_be_visible()
    job = newest_job(http)
    assert job["status"] == "completed"
    expect(answer(page)).to_contain_text(f"{job['usage']['completion_tokens']} token")
    expect(page.locator("#models")).to_contain_text("1 worker · llama-server")
