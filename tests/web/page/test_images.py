import pytest
from PIL import Image
from playwright.sync_api import expect

from benchmarks.rig import wait_for
from tests.deployment import Deployment
from tests.pictures import encoded, picture
from tests.web.page.using import answer, button, choose_image, send

pytestmark = pytest.mark.slow

HAND_OVER = """(box, [how, base64]) => {
  const data = new DataTransfer();
  const bytes = Uint8Array.from(atob(base64), (each) => each.charCodeAt(0));
  data.items.add(new File([bytes], "a.png", { type: "image/png" }));
  const Kind = how === "paste" ? ClipboardEvent : DragEvent;
  box.dispatchEvent(new Kind(how, { clipboardData: data, dataTransfer: data, bubbles: true }));
}"""


@pytest.fixture(scope="module")
def url(redis_program):
    with Deployment() as rig:
        http = rig.simple(worker=("--name", "blind"))
        rig.scripted_worker("--name", "seeing", "--vision")
        wait_for(lambda: len(http.workers()) == 2)
        yield http.url


def open_with(page, url, model):
    page.goto(url)
    page.get_by_label("Model", exact=True).select_option(model)


def test_images_are_pasted_dropped_or_chosen_and_stay_in_their_chat(url, page):
    open_with(page, url, "seeing")
    for how, colour in (("paste", "red"), ("drop", "white"), ("drop", "green")):
        page.get_by_label("Message").evaluate(HAND_OVER, [how, encoded(picture(colour))])
    choose_image(page, picture("blue"))
    expect(page.locator("#attached img")).to_have_count(4)
    button(page, "Remove").nth(1).click()
    send(page, "")
    expect(answer(page)).to_contain_text("red:20x10 green:20x10 blue:20x10Done")

    page.reload()
    expect(page.locator("#turns img").last).to_have_js_property("naturalWidth", 20)
    send(page, "And now?")
    expect(page.locator("#turns .content")).to_have_text(["red:20x10 green:20x10 blue:20x10"] * 2)
    answer(page).get_by_role("link").click()
    expect(page.locator("#job-turns .turn").first).to_have_text("user[An image]")


def test_a_large_photo_is_shrunk_upright_and_a_file_that_is_no_image_is_named(url, page):
    open_with(page, url, "seeing")
    choose_image(page, b"%PDF", "report.pdf")
    expect(page.locator("#chat-error")).to_contain_text("report.pdf cannot be read as an image")
    (turned := Image.Exif())[0x0112] = 6
    choose_image(page, picture("green", (4096, 1024), "JPEG", exif=turned), "photo.jpg")
    send(page, "What is it?")
    expect(answer(page)).to_contain_text("green:512x2048")


def test_a_model_that_takes_no_images_says_so_and_the_message_is_kept(url, page):
    open_with(page, url, "blind")
    choose_image(page, picture())
    expect(page.locator("#model-note")).to_have_text("blind takes no images. Choose seeing.")
    send(page, "Look")
    expect(page.locator("#chat-error")).to_contain_text("This model takes no images")
    expect(page.get_by_label("Message")).to_have_value("Look")
    page.get_by_label("Model", exact=True).select_option("seeing")
    button(page, "Send").click()
    expect(answer(page)).to_contain_text("red:20x10")
