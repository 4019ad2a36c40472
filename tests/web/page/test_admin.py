import csv
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import ThreadingHTTPServer

import pytest
from playwright.sync_api import expect
from safetensors.torch import load, save

from benchmarks.rig import wait_for
from tests.scripted_worker import say
from tests.tokenspool.commands.server.up.test_up import client_of, interrupt, start_up
from tests.web.page.using import answer, button, fits_its_width, send, tab_to, use_key
from tests.workers.checkpoints.test_files import Hub
from tokenspool.tasks.redis.client import key
from tokenspool.tasks.start import connect

pytestmark = pytest.mark.slow


def enter(page, url, secret):
    page.goto(url)
    use_key(page, secret)
    expect(page.locator("#health")).to_have_text("Ready")


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def test_the_first_key_is_its_maker_s_own_and_leaves_each_of_their_tabs_working(deployment, page):
    http = deployment.simple()
    other = page.context.new_page()
    other.goto(f"{http.url}/#/jobs")
    page.goto(http.url)
    send(page, say("Kept"))
    expect(answer(page)).to_contain_text("KeptDone")
    page.get_by_role("link", name="Keys").click()
    button(page, "Make a key").click()
    expect(page.get_by_label("Admin:")).to_be_checked()
    expect(page.get_by_label("Admin:")).to_be_disabled()
    page.keyboard.type("me\n")
    expect(secret := page.locator("#key-made code")).to_be_visible()
    assert http.get("/v1/jobs").status_code == 401
    assert http.get("/v1/keys/current", headers=bearer(secret.text_content())).json()["admin"]
    with page.expect_response(lambda answer: "/v1/status" in answer.url and answer.ok):
        expect(page.get_by_role("dialog")).to_have_count(1)
    with page.expect_navigation():
        button(page, "Done").click()
    expect(page.locator("#key-list li")).to_contain_text("yours · admin")
    page.on("dialog", lambda question: question.accept())
    button(page, "Revoke").click()
    expect(page.locator("#key-list")).to_contain_text("That would leave no admin key")
    expect(other.locator("#health")).to_have_text("Ready")
    expect(other.get_by_role("dialog")).to_have_count(0)
    page.get_by_role("link", name="Chat").click()
    expect(page.locator("#chat")).to_contain_text("Kept")


def test_a_key_is_made_limited_changed_and_revoked_by_keyboard_on_a_phone(locked, page):
    def press(selector, text="\n"):
        tab_to(page, selector)
        page.keyboard.type(text)

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.set_viewport_size({"width": 340, "height": 680})
    enter(page, locked.admin.url, "the-admin-key")
    expect(page.locator("#to-keys")).to_be_visible()
    press("#to-keys")
    press("#make-key")
    expect(page.locator("#key-editor [name=name]")).to_be_focused()
    page.keyboard.type(name := "<b>Ann</b>" + "n" * 60)
    press("[name=tokens_per_day]", "5000")
    page.get_by_label("Last day").fill("2001-01-01")
    press("[name=max_storage]", "1.5")
    press("[name=models]", " \n")
    expect(page.locator("#key-editor .error")).to_contain_text("must be today or later")
    page.get_by_label("Last day").fill(f"{datetime.now(UTC).year + 2}-01-01")
    press("[name=save]")
    expect(button(page.locator("#key-made"), "Copy")).to_be_focused()
    assert fits_its_width(page)
    page.keyboard.press("Enter")
    expect(button(page, "Copied")).to_be_visible()
    secret = page.evaluate("() => navigator.clipboard.readText()")
    press("#key-made [name=close]")
    row = page.locator("#key-list li", has_text=name)
    expect(row).to_contain_text("only scripted")
    expect(row).to_contain_text("0 of 5,000 tokens used today")
    assert (secret in page.content(), fits_its_width(page)) == (False, True)
    made = locked.anonymous.get("/v1/keys/current", headers=bearer(secret)).json()
    assert (made["admin"], made["max_storage"], made["models"]) == (False, 3 * 2**19, ["scripted"])

    press("#key-list li:first-child [name=Change]")
    page.get_by_label("Tokens a day").fill("")
    press("[name=max_jobs]", "2\n")
    expect(page.locator("#key-editor")).to_be_hidden()
    expect(row).to_contain_text("no daily limit")
    changed = locked.admin.get(f"/v1/keys/{made['id']}").json()
    assert {name for name in changed if changed[name] != made[name]} == {
        "tokens_per_day",
        "max_jobs",
        "today",
    }
    page.on("dialog", lambda question: question.accept())
    press("#key-list li:first-child [name=Revoke]")
    expect(row.locator(".badge")).to_have_text("revoked")
    wait_for(lambda: locked.anonymous.get("/v1/jobs", headers=bearer(secret)).status_code == 401)


def test_an_admin_sees_every_key_s_usage_by_day_and_a_user_only_their_own(locked, user, page):
    ann, bob = user(tokens_per_day=1000), user()
    used = [each.run("hi", max_tokens=4)["usage"]["prompt_tokens"] + 4 for each in (ann, bob)]
    redis, day = connect(locked.redis_url), int(time.time() // 86400) - 10
    redis.call("HSET", key("usage_days"), day, 1)
    redis.call("HSET", key("daily_usage", str(day)), f"prompt_tokens {bob.key.id} <i>old</i>", 3000)
    enter(page, f"{locked.admin.url}/#/usage", "the-admin-key")
    legend, rows = page.locator(".daily li"), page.locator("#usage-report tbody tr")
    expect(legend).to_have_text(
        [f"{bob.key.name} · {3000 + used[1]:,}", f"{ann.key.name} · {used[0]}"]
    )
    bars = page.locator(".bars > div")
    assert (bars.count(), bars.last.locator("div").count()) == (30, 2)
    assert bars.nth(19).locator("div").evaluate("part => part.style.height") == "75%"
    page.get_by_label("Used by").select_option(label=bob.key.name)
    expect(legend).to_have_text(["<i>old</i> · 3,000", f"scripted · {used[1]}"])
    expect(rows.last).to_contain_text(f"{datetime.now(UTC).date() - timedelta(10)}")
    page.get_by_label("Period").select_option("7")
    expect(rows).to_have_count(1)
    with page.expect_download() as waiting:
        button(page, "Download CSV").click()
    [line] = csv.DictReader(waiting.value.path().read_text().splitlines())
    assert (line["key_name"], line["completion_tokens"]) == (bob.key.name, "4")
    page.set_viewport_size({"width": 340, "height": 680})
    assert fits_its_width(page)

    page.locator("#change-key").click()
    use_key(page, ann.secret)
    expect(page.locator("#own-budget")).to_contain_text(f"{used[0]} of 1,000 tokens used today")
    expect(legend).to_have_text([f"scripted · {used[0]}"])
    for view in ("keys", "models", "usage"):
        page.goto(f"{ann.url}/#/{view}")
        expect(page).to_have_title(f"{view.capitalize()} · tokenspool")
        expect(page.locator(".for-admins:visible, main .actions")).to_have_count(0)


def test_a_batch_that_waits_for_its_key_s_budget_says_so_and_an_admin_sees_whose_it_is(
    locked, user, page, tmp_path
):
    ann = user(tokens_per_day=300)
    (file := tmp_path / "dear.txt").write_text(f"{say('a')}\n" * 20)
    enter(page, f"{ann.url}/#/batches", ann.secret)
    page.get_by_label("Drop in").set_input_files(file)
    button(page, "Start").click()
    row = page.locator("#batches .batches > li")
    expect(row).to_contain_text("budget of tokens for today is used up. It goes on at")
    expect(row.locator(".badge")).to_have_text("waiting")
    page.locator("#change-key").click()
    use_key(page, "the-admin-key")
    expect(page.locator("#whose")).to_have_text("admin")
    expect(row).to_contain_text(f"by {ann.key.name} · scripted")
    locked.admin.patch(f"/v1/keys/{ann.key.id}", json={"tokens_per_day": None})
    expect(row).to_contain_text("20 of 20 done")
    expect(row.locator(".wait")).to_be_hidden()


class SlowHub(Hub):
    """It holds the weights back until the test has seen their download."""

    def do_GET(self):
        if self.path.endswith(".safetensors"):
            self.server.may_send.wait(120)
        super().do_GET()


@pytest.fixture
def hub(tiny_model):
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowHub) as server:
        files = {file.name: file.read_bytes() for file in tiny_model.iterdir()}
        # Only a file of 1 MiB has its progress told.
        weights = load(files["model.safetensors"])
        files["model.safetensors"] = save(weights, {"format": "pt", "padding": " " * 2**20})
        server.repos, server.may_send = {"org/tiny": files, "org/empty": {}}, threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_model_is_added_unloaded_and_loaded_and_a_failed_one_is_explained_and_removed(
    deployment, tiny_model, hub, page
):
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
    env |= {"HF_HUB_CACHE": str(deployment.folder / "hub"), "NO_PROXY": "127.0.0.1"}
    options = ("--model", tiny_model, "--name", "first", "--devices", "cpu", "--threads", 1)
    up = start_up(deployment, *options, env=env)

    def add(model):
        page.get_by_label("A model on").fill(model)
        page.keyboard.press("Enter")

    with client_of(up) as http:
        page.set_viewport_size({"width": 340, "height": 680})
        page.goto(f"{http.url}/#/models")
        page.on("dialog", lambda question: question.accept())
        add("org/empty")
        row = page.locator("#model-list li", has_text="org/empty")
        expect(row.locator(".badge")).to_have_text("failed")
        expect(row.locator(".reason")).to_contain_text("org/empty")
        assert fits_its_width(page)
        button(row, "Remove").click()
        expect(page.locator("#model-list h3")).to_have_text(["first"])

        add("https://huggingface.co/org/tiny/tree/main")
        row = page.locator("#model-list li", has_text="org/tiny")
        expect(row.locator(".badge")).to_have_text("downloading")
        expect(row.get_by_role("progressbar")).to_be_visible()
        hub.may_send.set()
        expect(row.locator(".badge")).to_have_text("loaded")
        button(row, "Unload").click()
        expect(button(row, "Load")).to_be_focused()
        assert "org/tiny" not in [each["model"] for each in http.workers()]
        page.keyboard.press("Enter")
        expect(row.locator(".badge")).to_have_text("loaded")
        button(row, "Make it the default").click()
        expect(row.locator(".faint")).to_contain_text("the default")
        assert http.run("once", max_tokens=1)["model"] == "org/tiny"
    interrupt(up)
