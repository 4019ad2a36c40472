"""The chats that the browser keeps."""

import os

import pytest
from PIL import Image
from playwright.sync_api import expect

from benchmarks.rig import wait_for
from tests.pictures import saved
from tests.scripted_worker import say
from tests.web.page.using import (
    answer,
    button,
    choose_image,
    fits_its_width,
    newest_job,
    send,
    text_of,
    use_key,
)
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.start import connect

pytestmark = pytest.mark.slow

STORED = """async () => {
  const { chats, loaded } = await import("/page/chat/history.js");
  await loaded;
  return JSON.stringify([...chats.values()]);
}"""


def titles(page):
    return page.locator("#chats .gist")


def talk(page, text):
    send(page, say(text))
    expect(answer(page)).to_contain_text(f"{text}Done")


def reopened(page, url):
    page.close()
    tab = page.context.new_page()
    tab.goto(url)
    return tab


def test_a_chat_outlasts_its_tab_and_its_jobs_and_can_be_renamed_and_deleted(site, page):
    page.goto(site.http.url)
    talk(page, "One")
    site.http.delete(f"/v1/jobs/{newest_job(site.http)['id']}")
    page = reopened(page, site.http.url)
    page.set_viewport_size({"width": 340, "height": 680})
    button(page, "Chats").click()
    titles(page).click()
    expect(answer(page)).to_contain_text("OneDone")
    talk(page, "Two")
    job = newest_job(site.http)
    assert [each["content"] for each in job["request"]["messages"]][1:] == ["One", say("Two")]
    assert fits_its_width(page)

    page.on("dialog", lambda question: question.accept("Counting"))
    button(page, "Rename").click()
    expect(titles(page)).to_have_text(["Counting"])
    button(page, "Delete").click()
    wait_for(lambda: site.http.get(f"/v1/jobs/{job['id']}").status_code == 404)
    page.reload()
    assert page.evaluate(STORED) == "[]"


def test_an_answer_runs_on_after_new_chat_in_any_tab_and_after_every_tab_is_closed(site, page):
    page.goto(site.http.url)
    send(page, "[hold:2]")
    expect(answer(page)).to_contain_text("2 tokens")
    copy = page.context.new_page()
    copy.goto(page.url)
    for tab in (copy, page):
        expect(answer(tab)).to_contain_text("2 tokens")
        button(tab, "New chat").click()
        expect(tab.locator("#turns")).to_be_empty()
    copy.close()
    page = reopened(page, site.http.url)
    expect(page.locator("#chats")).to_contain_text("Answering")
    job = newest_job(site.http)
    assert job["status"] == "running"

    # Its end is collected while another chat is shown, and so outlasts the job.
    site.http.cancel(job["id"])
    expect(page.locator("#chats")).not_to_contain_text("Answering")
    site.http.delete(f"/v1/jobs/{job['id']}")
    titles(page).click()
    expect(answer(page)).to_contain_text("Stopped")
    assert text_of(page) == job["text"].strip()


def test_an_answer_whose_job_expires_unread_keeps_what_was_seen_of_it(site, page):
    page.goto(site.http.url)
    send(page, "[hold:3]")
    expect(answer(page)).to_contain_text("3 tokens")
    job, url = newest_job(site.http), page.url
    wait_for(lambda: job["text"].strip() in page.evaluate(STORED))
    page.goto("about:blank")
    site.http.delete(f"/v1/jobs/{job['id']}")
    page.goto(url)
    expect(answer(page)).to_contain_text("The rest is lost")
    assert text_of(page) == job["text"].strip()


def test_two_tabs_that_write_to_one_chat_at_once_keep_both_turns(site, page):
    page.goto(site.http.url)
    talk(page, "Both")
    other = page.context.new_page()
    # So that each writes without having heard of the other.
    other.add_init_script("BroadcastChannel.prototype.postMessage = () => {}")
    other.goto(page.url)
    talk(other, "Left")
    expect(page.locator("#turns .content")).to_have_text(["Both"])
    talk(page, "Right")
    for tab in (page, other):
        expect(tab.locator("#turns .content")).to_have_text(["Both", "Left", "Right"])


def test_storage_that_is_full_says_so_and_catches_up_once_there_is_room(deployment, page):
    url = deployment.simple(worker=("--vision",)).url
    page.goto(url)
    browser = page.context.new_cdp_session(page)
    browser.send("Storage.overrideQuotaForOrigin", {"origin": url, "quotaSize": 1})
    page.reload()
    choose_image(page, saved(Image.frombytes("L", (200, 200), os.urandom(40_000))))
    talk(page, "Seen")
    expect(page.locator("#unsaved")).to_contain_text("storage is full")
    browser.send("Storage.overrideQuotaForOrigin", {"origin": url})
    talk(page, "Kept")
    expect(page.locator("#unsaved")).to_be_hidden()
    page.reload()
    expect(page.locator("#turns .content")).to_have_text(["Seen", "Kept"])


def test_a_browser_that_stores_nothing_still_chats_and_says_so(site, page):
    page.add_init_script("IDBFactory.prototype.open = () => { throw new DOMException('no') }")
    page.goto(site.http.url)
    talk(page, "Anyway")
    expect(page.locator("#unsaved")).to_contain_text("store nothing")


def test_each_key_has_its_own_chats_which_leave_when_it_is_forgotten(deployment, page):
    def change_to(secret, name):
        button(page, "API key").click()
        use_key(page, secret)
        expect(page.locator("#whose")).to_have_text(name)

    url = deployment.simple("--api-key", "the-admin").url
    alice, _ = Keys(connect(deployment.redis_url)).create("alice")
    page.goto(url)
    use_key(page, alice)
    talk(page, "Hers")
    page.get_by_label("Message").fill("her draft")
    change_to("the-admin", "admin")
    assert page.evaluate(STORED) == "[]"
    expect(page.get_by_label("Message")).to_be_empty()
    talk(page, "Theirs")
    change_to(alice, "alice")
    expect(titles(page)).to_have_text([say("Hers")])

    other = page.context.new_page()
    other.goto(url)
    expect(titles(other)).to_have_count(1)
    page.on("dialog", lambda question: question.accept())
    button(page, "API key").click()
    button(page, "Forget the key").click()
    for tab in (page, other):
        expect(tab.locator("#health")).to_have_text("A key is needed")
        expect(titles(tab)).to_have_count(0)
    use_key(page, alice)
    expect(page.locator("#whose")).to_have_text("alice")
    assert page.evaluate(STORED) == "[]"
    change_to("the-admin", "admin")
    expect(titles(page)).to_have_text([say("Theirs")])
