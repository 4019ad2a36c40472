import re

from playwright.sync_api import expect

from benchmarks.rig import ROOT, wait_for
from tests.programs import plain_proxy
from tests.scripted_worker import say
from tests.web.page.using import (
    answer,
    fits_its_width,
    newest_job,
    send,
    tab_to,
    text_of,
    until_more_text,
)
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.start import connect

MARKUP = '<img src=x onerror="document.title=1"><b>é 😀</b>\n\n  </div><script>1</script>'


def test_a_chat_shows_markup_as_text_and_sends_its_history(site, page):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    policy = page.goto(site.http.url).headers["content-security-policy"]
    send(page, say(MARKUP))
    expect(answer(page)).to_contain_text(re.compile(r"Done · \d+ tokens"))
    assert text_of(page) == MARKUP.replace("\n\n", "")
    send(page, say("Bye"))
    expect(answer(page)).to_contain_text("ByeDone")
    history = [each["content"] for each in newest_job(site.http)["request"]["messages"]]
    assert history == [say(MARKUP), MARKUP, say("Bye")]

    answer(page).get_by_role("link").click()
    expect(page.locator("#job-turns")).to_contain_text("<script>1</script>")
    assert page.locator("main img, main b, main script").count() == 0
    assert all(url.startswith(site.http.url) for url in requested)
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


def test_an_answer_carries_on_after_a_reload_an_api_restart_and_a_killed_worker(site, page):
    page.goto(site.http.url)
    count = len(site.http.get("/v1/jobs?limit=1000").json()["data"])
    send(page, "[pace:0.05]")
    until_more_text(page)
    expect(answer(page)).to_contain_text(re.compile(r"[1-9][\d.]* tokens/s"))

    before = text_of(page)
    page.reload()
    until_more_text(page)
    assert text_of(page).startswith(before)

    site.first_api.kill()
    expect(answer(page)).to_contain_text("Reconnecting")
    site.first_api.start()
    until_more_text(page)

    site.first_worker.kill()
    expect(answer(page)).to_contain_text("No worker serves scripted")
    expect(page.locator("#workers")).to_contain_text("Missing since")
    site.first_worker.start()
    until_more_text(page)

    # What was streamed, and not the text that the page reads once the job has ended.
    streamed = text_of(page)
    page.get_by_role("button", name="Stop").click()
    expect(answer(page)).to_contain_text(re.compile("Stopped.*2 attempts"))
    job = newest_job(site.http)
    assert job["text"].strip().startswith(streamed)
    assert (job["status"], job["text"].strip()) == ("cancelled", text_of(page))
    assert len(site.http.get("/v1/jobs?limit=1000").json()["data"]) == count + 1


def test_the_queue_the_slots_and_the_charts_are_live(site, page):
    ahead = [site.http.submit(prompt) for prompt in ("[pace:0.02]", "[hold:1]")]
    page.goto(site.http.url)
    send(page, "[hold:3]")
    expect(answer(page)).to_contain_text("Queued, position 2")
    expect(page.locator("#queue strong")).to_have_text("2")
    expect(page.locator("#throughput strong")).to_have_text(re.compile("^[1-9]"))
    expect(page.locator("#throughput .line")).to_have_attribute("d", re.compile(" "))
    expect(page.locator("#workers")).to_contain_text(re.compile(r"Slots1 / 1\d+\sMiB\sRAM"))
    site.http.cancel(ahead[0])
    expect(answer(page)).to_contain_text("Queued, position 1")
    site.http.cancel(ahead[1])
    expect(answer(page)).to_contain_text("3 tokens")
    site.http.cancel(newest_job(site.http)["id"])


def test_a_refused_message_is_explained_and_not_lost(site, page):
    page.goto(site.http.url)
    send(page, "~" * 9000)
    expect(page.locator("#chat-error")).to_contain_text("This message is too long")
    expect(page.get_by_label("Message")).to_have_value("~" * 9000)
    expect(page.locator("#turns > *, #chats li")).to_have_count(0)


def test_the_keyboard_alone_stops_an_answer_and_opens_a_live_job(site, page):
    page.goto(site.http.url)
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.type("[hold:2]\n")
    expect(answer(page)).to_contain_text("2 tokens")
    page.keyboard.press("Escape")
    expect(answer(page)).to_contain_text("Stopped")

    job_id = site.http.submit("[pace:0.05]")
    tab_to(page, "#to-jobs")
    page.keyboard.press("Enter")
    expect(page.locator(f"#{job_id}")).to_contain_text("running")
    tab_to(page, f"#{job_id} a")
    newer = site.http.submit("a", max_tokens=1)
    expect(page.locator(f"#{newer}")).to_contain_text("queued #1")
    page.keyboard.press("Enter")
    assert page.url.endswith(f"#/jobs/{job_id}")
    expect(answer(page, "#job")).to_contain_text("tokens/s")
    tab_to(page, "#cancel")
    page.keyboard.press("Enter")
    expect(page.locator("#job-facts")).to_contain_text("cancelled")
    assert text_of(page, "#job") == site.http.job(job_id)["text"].strip()


def test_the_job_list_pages_and_filters_and_an_unknown_link_says_so(site, page):
    failed = site.http.run("[fail:0]")["id"]
    for _ in range(20):
        site.http.run([5, 6], max_tokens=1)
    page.goto(f"{site.http.url}/#/jobs")
    expect(page.locator("#job-list li")).to_have_count(20)
    page.get_by_role("button", name="Older").click()
    expect(page.locator("#job-list li").first).to_have_id(failed)
    page.get_by_label("Status").select_option("failed")
    expect(page.locator("#job-list li")).to_have_count(1)
    page.reload()
    expect(page.get_by_label("Status")).to_have_value("failed")
    page.locator("#job-list a").click()
    expect(page.locator("#job-error")).to_contain_text("This job failed: ")
    page.goto(f"{site.http.url}/#/jobs/job_none")
    expect(page.locator("#job-error")).to_contain_text("There is no such job")


def test_every_view_fits_a_phone_in_light_and_dark(site, page):
    job_id = site.http.run(say("x" * 300))["id"]
    page.set_viewport_size({"width": 340, "height": 680})
    for view, shown in (
        ("", "#workers h3"),
        ("jobs", "#job-list a"),
        ("batches", ".drop"),
        (f"jobs/{job_id}", "dd"),
    ):
        page.goto(f"{site.http.url}/#/{view}")
        expect(page.locator(shown).first).to_be_visible()
        assert fits_its_width(page)
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colors = page.evaluate(
            "() => ['color', 'backgroundColor'].map((k) => getComputedStyle(document.body)[k])"
        )
        text, background = (int(re.search(r"\d+", color)[0]) for color in colors)
        assert (background - text) * (1 if scheme == "light" else -1) > 180


def test_a_browser_keeps_the_files_of_the_servers_own_version(site, page):
    page.goto(site.http.url)
    page.goto("about:blank")
    page.goto(site.http.url)
    loaded = page.evaluate("performance.getEntriesByType('resource').map((each) => each.toJSON())")
    files = [each for each in loaded if "/page@" in each["name"] and ".svg" not in each["name"]]
    assert {each["transferSize"] for each in files} == {0}
    assert site.http.get("/page@other/main.js").headers["Cache-Control"] == "no-cache"


def test_the_manuals_example_writes_an_answer_into_a_page(site, page):
    example = re.search(
        r"```js\n(.*?)```", (ROOT / "docs/reference/browser-client.md").read_text(), re.DOTALL
    )[1]
    page.goto(f"{site.http.url}/health")
    example = example.replace("http://localhost:8000", site.http.url)
    page.add_script_tag(type="module", content=f"{example}; window.done = job.id")
    job_id = wait_for(lambda: page.evaluate("window.done"))
    assert page.locator("body").text_content().endswith(site.http.job(job_id)["text"])
    assert site.http.job(job_id)["usage"]["completion_tokens"] == 50


def test_it_asks_for_a_key_keeps_it_and_forgets_it(deployment, page):
    deployment.simple("--api-key", "the-admin-key")
    secret, _ = Keys(connect(deployment.redis_url)).create("alice")
    page.goto(plain_proxy(deployment, deployment.first_api))
    dialog = page.get_by_role("dialog")
    for wrong, complaint in (("tsp_wrong", "not known"), ("“tsp_quoted”", "only ASCII")):
        dialog.get_by_label("Key", exact=True).fill(wrong)
        page.keyboard.press("Enter")
        expect(dialog).to_contain_text(complaint)
    dialog.get_by_label("Key", exact=True).fill(f" {secret} ")
    page.keyboard.press("Enter")
    send(page, say("Hello"))
    expect(answer(page)).to_contain_text("HelloDone")
    page.get_by_role("link", name="Jobs").click()
    page.reload()
    expect(page.locator("#job-list li")).to_have_count(1)

    expect(page.locator("#whose")).to_have_text("alice")
    page.on("dialog", lambda question: question.accept())
    page.get_by_role("button", name="API key").click()
    page.get_by_role("button", name="Forget the key").click()
    expect(page.locator("#health")).to_have_text("A key is needed")
    expect(page.locator("#jobs-note")).to_contain_text("This server needs a key. Ask whoever")
    expect(page.locator("body")).not_to_contain_text("Bearer")
    assert secret not in page.evaluate("() => JSON.stringify([localStorage, sessionStorage])")
