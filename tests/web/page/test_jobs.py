import json
import re

import pytest
from playwright.sync_api import expect

from benchmarks.rig import wait_for
from tests.scripted_worker import say
from tests.web.page.using import answer, button, send, use_key
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.start import connect

pytestmark = pytest.mark.slow


def turns(page):
    expect(page.locator("#job-turns .turn").first).to_be_visible()
    texts = page.locator("#job-turns .turn > *").all_text_contents()
    return list(zip(texts[::2], texts[1::2], strict=True))


def test_every_turn_of_an_agents_job_is_labelled_and_found_by_its_responses_id(families, page):
    call = {"name": "add", "arguments": '{"a": 1}'}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Sum?"}]},
        {"type": "function_call", "call_id": "c", **call},
        {"type": "function_call_output", "call_id": "c", "output": "1"},
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Sum?"},
        {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "c", "content": "1"},
    ]
    bodies = {
        "responses": {"instructions": "Be brief.", "input": items, "max_output_tokens": 2},
        "chat/completions": {"messages": messages, "max_tokens": 2},
    }
    for route, body in bodies.items():
        made = families.post(f"/v1/{route}", json=body | {"model": "hermes"}).json()
        page.goto(f"{families.url}/#/jobs")
        page.get_by_label("Search").fill(made["id"])
        page.keyboard.press("Enter")
        page.reload()
        expect(page.get_by_label("Search")).to_have_value(made["id"])
        expect(page.locator("#job-list li")).to_have_count(1)
        page.locator("#job-list a").click()
        assert turns(page) == [
            ("system", "Be brief."),
            ("user", "Sum?"),
            ("tool call", 'add({"a": 1})'),
            ("tool result", "1"),
        ]
        expect(page).to_have_title(f"Job …{made['id'][-6:]} · tokenspool")
        expect(page.locator("#job-facts")).to_contain_text("first token after")


def test_a_job_that_is_deleted_leaves_only_the_message(site, page):
    job_id = site.http.submit("[hold:2] a secret")
    page.goto(f"{site.http.url}/#/jobs/{job_id}")
    expect(answer(page, "#job")).to_contain_text("2 tokens")
    site.http.delete(f"/v1/jobs/{job_id}")
    expect(page.locator("#job-error")).to_contain_text("There is no such job")
    assert page.locator("#job-facts, #job-turns").all_text_contents() == ["", ""]


def test_eight_tabs_on_six_connections_follow_and_cancel_their_jobs(site, page):
    jobs = [site.http.submit("[hold:2]") for _ in range(8)]
    tabs = [page, *(page.context.new_page() for _ in jobs[1:])]
    for tab, job_id in zip(tabs, jobs, strict=True):
        tab.set_viewport_size({"width": 340, "height": 200})
        tab.goto(f"{site.http.url}/#/jobs/{job_id}")
        expect(tab.locator("#job .answer")).to_contain_text(re.compile("Queued|2 tokens"))
        if tab in tabs[2:-1]:
            # Without a window, Chromium takes every tab to be in view.
            tab.evaluate("() => Object.defineProperty(document, 'hidden', {value: true})")
    button(tabs[0], "Cancel").click()
    expect(answer(tabs[0], "#job")).to_contain_text("Stopped")
    expect(answer(tabs[1], "#job").locator(".content")).to_have_text(re.compile(r"\w+ \w+"))
    for job_id in reversed(jobs):
        site.http.cancel(job_id)
    expect(answer(tabs[-1], "#job")).to_contain_text("Stopped")


def test_figures_are_marked_as_old_during_an_outage_which_leaves_a_gap(site, page):
    site.http.run("a", max_tokens=1)
    page.goto(f"{site.http.url}/#/jobs")
    line = page.locator("#queue .line")
    expect(line).to_have_attribute("d", re.compile(" "))
    expect(page.locator("#job-list li").first).to_be_visible()
    site.first_api.kill()
    expect(page.locator("#old")).to_contain_text("Out of date")
    expect(page.locator("#jobs-note")).to_contain_text("These are out of date")
    site.first_api.start()
    expect(page.locator("#old")).to_be_hidden()
    assert line.get_attribute("d").count("M") > 1


def test_nothing_of_a_key_stays_in_any_tab_once_it_is_replaced_or_revoked(deployment, page):
    url = deployment.simple("--api-key", "admin").url
    keys = Keys(connect(deployment.redis_url))
    secret, alice = keys.create("alice")
    page.goto(url)
    use_key(page, secret)
    send(page, say("Private"))
    expect(answer(page)).to_contain_text("PrivateDone")

    other = page.context.new_page()
    other.goto(f"{url}/#/jobs")
    button(other, "API key").click()
    use_key(other, "admin")
    expect(page.locator("#turns")).to_be_empty()
    expect(other.get_by_role("dialog")).to_be_hidden()
    other.locator("#job-list a").click()
    expect(other.locator("#job-facts")).to_contain_text("Owneralice")

    button(other, "API key").click()
    use_key(other, secret)
    expect(other.get_by_role("dialog")).to_be_hidden()
    expect(other.locator("#job-turns")).to_contain_text("Private")
    keys.revoke(alice)
    for tab in (page, other):
        expect(tab.get_by_role("dialog")).to_be_visible()
        expect(tab.locator("main")).not_to_contain_text("Private")
    assert secret not in page.evaluate("() => JSON.stringify([localStorage, sessionStorage])")


def test_an_open_job_says_why_it_waits_and_its_figures_are_live(site, page):
    def figure(pattern):
        return float(re.search(pattern, facts.text_content())[1])

    facts = page.locator("#job-facts")
    ahead = site.http.submit("[hold:1]", priority="high")
    job_id = site.http.submit("[pace:0.02] [cached:3]", priority="low")
    page.goto(f"{site.http.url}/#/jobs/{job_id}")
    expect(facts).to_contain_text("It waits for a free slot")
    expect(facts).to_contain_text("0 of them cached")
    waited = figure(r"([\d.]+) s in the queue")
    wait_for(lambda: figure(r"([\d.]+) s in the queue") > waited)
    site.http.cancel(ahead)
    expect(facts).to_contain_text(re.compile("first token after.*tokens/s.*3 of them cached"))
    expect(facts).not_to_contain_text("Waiting")

    urgent = site.http.submit("[hold:1]", priority="high")
    for told in (facts, answer(page, "#job")):
        expect(told).to_contain_text("It gave its slot to a more urgent job")
    expect(facts).to_contain_text("paused for")
    own_rate = site.http.job(job_id)["timings"]["tokens_per_second"]
    wait_for(lambda: figure(r"([\d.]+) tokens/s") < 0.8 * own_rate)
    for each in (job_id, urgent):
        site.http.cancel(each)


def test_a_batchs_line_leads_to_its_batch_also_once_it_has_ended(site, page):
    ahead = site.http.submit("[hold:1]")
    line = json.dumps({"custom_id": "a", "body": {"prompt": f"[pace:0.2] {say('Paris it is')}"}})
    file = site.http.post("/v1/files", files={"file": line}, data={"purpose": "batch"}).json()
    asked = {"input_file_id": file["id"], "endpoint": "/v1/jobs", "completion_window": "24h"}
    batch_id = site.http.post("/v1/batches", json=asked).json()["id"]
    page.goto(f"{site.http.url}/#/jobs")
    page.locator("#job-list a", has_text="in a batch").click()
    link = page.locator("#job-facts a")
    expect(link).to_have_text(batch_id)
    site.http.cancel(ahead)
    expect(link).to_have_text("its batch")
    expect(answer(page, "#job")).to_contain_text("Paris it is")
    page.reload()
    expect(link).to_have_attribute("href", f"#/batches/{batch_id}")
    site.http.delete(f"/v1/batches/{batch_id}").raise_for_status()
    expect(page.locator("#job-error")).to_contain_text("There is no such job")


def test_a_search_finds_the_jobs_that_have_its_words_or_its_phrase(site, page):
    for number in [*range(100, 160), 41, 41, 41]:
        site.http.submit(f"filler {number}", max_tokens=1)
    site.http.run("41 is no filler", max_tokens=1)
    page.goto(f"{site.http.url}/#/jobs")
    for search, found in (("filler 41", ["41 is no filler"]), ('"filler 41"', [])):
        page.get_by_label("Search").fill(search)
        page.keyboard.press("Enter")
        expect(page.locator("#job-list .gist")).to_have_text(found + ["filler 41"] * 3)


def test_an_admin_sees_and_filters_by_owner_model_and_priority(deployment, page):
    url = deployment.simple("--api-key", "admin").url
    deployment.scripted_worker("--name", "second")
    secrets = {name: Keys(connect(deployment.redis_url)).create(name)[0] for name in ("al", "bo")}
    al, bo = (
        deployment.client(deployment.first_api, headers={"X-Api-Key": secret})
        for secret in secrets.values()
    )
    wait_for(lambda: len(al.workers()) == 2)
    al.run("one", model="scripted", max_tokens=1)
    bo.run("two", model="second", max_tokens=1)
    bo.run("three", model="scripted", max_tokens=1, priority="low")
    page.goto(f"{url}/#/jobs")
    use_key(page, "admin")
    gists = page.locator("#job-list .gist")
    expect(page.locator("#job-list .facts").first).to_contain_text("bo · scripted · low priority")
    for name, value, left in (
        ("Owner", "bo", ["three", "two"]),
        ("Of the model", "scripted", ["three"]),
        ("Owner", "", ["three", "one"]),
        ("Priority", "normal", ["one"]),
    ):
        page.locator("#jobs").get_by_label(name).select_option(value)
        expect(gists).to_have_text(left)
    page.reload()
    expect(page.get_by_label("Of the model")).to_have_value("scripted")

    button(page, "API key").click()
    use_key(page, secrets["al"])
    expect(page.locator("#whose")).to_have_text("al")
    expect(gists).to_have_text(["one"])
    expect(page.locator("#jobs").get_by_label("Owner")).to_be_hidden()


def test_an_embedding_and_a_reranking_job_show_their_kind_inputs_and_progress(deployment, page):
    http = deployment.simple(worker=("--task", "embed", "--hold"))
    deployment.scripted_worker("--task", "rerank")
    wait_for(lambda: len(http.workers()) == 2)
    texts = ["The Longest one of them", "a shorter one", "stop"]
    http.post("/v1/embeddings", json={"input": texts, "background": True}).raise_for_status()
    http.post("/v1/rerank", json={"query": "Which?", "documents": texts[:1]}).raise_for_status()
    page.goto(f"{http.url}/#/jobs")
    expect(page.locator("#job-list .gist")).to_have_text(["Which?", texts[0]])
    expect(page.locator("#job-list li").first).to_contain_text("1 of 1 document scored")
    page.locator("#job-list a").last.click()
    expect(page.locator("#job-facts")).to_contain_text("EmbeddingsProgress2 of 3 inputs embedded")
    assert turns(page) == [(f"input {n} of 3", text) for n, text in enumerate(texts, 1)]
    expect(answer(page, "#job")).to_be_hidden()
    button(page, "Cancel").click()
    expect(page.locator("#job-facts")).to_contain_text("cancelled")
