"""What a person does at the page, and sees."""

import mimetypes

import pytest
from playwright.sync_api import expect

from benchmarks.rig import wait_for


def send(page, message):
    expect(page.locator("#health")).to_have_text("Ready")
    page.get_by_label("Message").fill(message)
    page.keyboard.press("Enter")


def answer(page, view="#chat"):
    return page.locator(f"{view} .answer").last


def text_of(page, view="#chat"):
    return answer(page, view).locator(".content").text_content().strip()


def until_more_text(page):
    before = text_of(page)
    wait_for(lambda: len(text_of(page)) > len(before) + 10, 120)
    assert text_of(page).startswith(before)


def newest_job(http):
    return http.get("/v1/jobs?limit=1").json()["data"][0]


def tab_to(page, selector):
    for _ in range(40):
        page.keyboard.press("Tab")
        if page.locator(f"{selector}:focus").count():
            return
    pytest.fail(f"Tab never reaches {selector}")


def fits_its_width(page):
    """Nothing sticks out, and the name in the header is on one line."""
    width = page.evaluate("() => document.documentElement.scrollWidth")
    return width <= page.viewport_size["width"] and page.locator("h1").bounding_box()["height"] < 40


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def use_key(page, key):
    page.get_by_role("dialog").get_by_label("Key", exact=True).fill(key)
    page.keyboard.press("Enter")


def choose_image(page, data, name="a.png"):
    with page.expect_file_chooser() as chooser:
        button(page, "Add image").click()
    kind = mimetypes.guess_type(name)[0]
    chooser.value.set_files({"name": name, "mimeType": kind, "buffer": data})
