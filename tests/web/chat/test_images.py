"""Images in every dialect, for a scripted model that says what it was shown."""

import hashlib
import http.server
import threading
import uuid

import anthropic
import pytest

from benchmarks.rig import wait_for
from tests import batching
from tests.pictures import encoded, inline, picture
from tests.web.dialects.openai.clients import refusal, user
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.start import connect

RED, BLUE = picture("red"), picture("blue", (30, 40), "WEBP")
SEEN = "red:20x10 blue:30x40"
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


@pytest.fixture
def seeing(seeing_deployment):
    return seeing_deployment.http


def upload(client, data):
    return batching.upload(client, data, purpose="vision").raise_for_status().json()["id"]


def part(path, data=None, file_id=None):
    if path == RESPONSES:
        url = data and inline(data)["image_url"]["url"]
        return {"type": "input_image", **({"image_url": url} if data else {"file_id": file_id})}
    if path == MESSAGES:
        source = {"type": "base64", "data": encoded(data)} if data else {"type": "file"}
        return {"type": "image", "source": source | ({} if data else {"file_id": file_id})}
    return inline(data) if data else {"type": "file", "file": {"file_id": file_id}}


def at(url):
    return user([{"type": "image_url", "image_url": {"url": url}}])


def as_result(path, content):
    if path == RESPONSES:
        return [*user("Go."), {"type": "function_call_output", "call_id": "a", "output": content}]
    if path == MESSAGES:
        return user([{"type": "tool_result", "tool_use_id": "a", "content": content}])
    return [*user("Go."), {"role": "tool", "tool_call_id": "a", "content": content}]


def ask(client, path, chat, headers=None, **more):
    body = {"input" if path == RESPONSES else "messages": chat, "max_tokens": 99, **more}
    return client.post(path, json=body, headers=headers)


def job_of(client, response):
    assert response.is_success, response.text
    return client.result(response.headers["X-Job-Id"])


def stored(client):
    return connect(client.redis_url).call("KEYS", "tokenspool:image:*")


def fresh():
    """Make an image that no other test has stored, and return it with its digest."""
    data = RED + uuid.uuid4().bytes
    return data, hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize("in_result", [False, True])
@pytest.mark.parametrize("path", ["/v1/jobs", CHAT, RESPONSES, MESSAGES])
def test_each_dialect_takes_inline_and_uploaded_images_in_order(seeing, path, in_result):
    parts = [part(path, RED), part(path, file_id=upload(seeing, BLUE))]
    job = job_of(seeing, ask(seeing, path, as_result(path, parts) if in_result else user(parts)))
    assert job["text"] == SEEN
    assert encoded(RED) not in str(job["request"])


def test_ollama_takes_images_in_a_chat_a_result_and_a_prompt_with_a_context(seeing):
    both, usual = [encoded(RED), encoded(BLUE)], {"model": "scripted", "stream": False}
    for role in ("user", "tool"):
        messages = [*user("Go."), {"role": role, "content": "These.", "images": both}]
        answer = seeing.post("/api/chat", json=usual | {"messages": messages})
        assert answer.json()["message"]["content"] == SEEN
    asked = usual | {"prompt": "These.", "images": both}
    first = seeing.post("/api/generate", json=asked).json()
    second = seeing.post("/api/generate", json=asked | {"context": first["context"]}).json()
    assert first["response"] == second["response"] == SEEN
    row = max(first["context"])
    assert first["context"].count(row) == second["context"].count(row) == 2 + 12
    assert "vision" in seeing.post("/api/show", json=usual).json()["capabilities"]


def test_anthropic_s_client_uploads_an_image_and_counts_its_tokens(seeing):
    with anthropic.Anthropic(base_url=seeing.url, api_key="none") as client:
        file = client.beta.files.upload(file=("a.webp", BLUE, "image/webp"))
        chat = user([part(MESSAGES, file_id=file.id)])
        counted = client.messages.count_tokens(model="scripted", messages=chat).input_tokens
        answer = client.messages.create(model="scripted", messages=chat, max_tokens=50)
    assert (answer.content[0].text, answer.usage.input_tokens) == ("blue:30x40", counted)


def test_a_batch_s_lines_take_images_which_go_with_their_jobs(seeing):
    data, digest = fresh()
    contents = [[inline(data), part(CHAT, file_id=upload(seeing, BLUE))], [inline(data[:50])]]
    lines = batching.lines_of({"messages": user(each)} for each in contents)
    batch = batching.ended(seeing, batching.create(seeing, lines, CHAT))
    [good], [bad] = batching.results(seeing, batch), batching.results(seeing, batch, "error")
    assert good["response"]["body"]["choices"][0]["message"]["content"] == SEEN
    assert "damaged" in str(bad)
    assert digest not in str(stored(seeing))


def test_a_job_shows_its_images_by_digest_and_its_request_can_be_sent_again(seeing):
    data, digest = fresh()
    job = seeing.run(messages=user([inline(data)]))
    assert job["request"]["messages"] == at(f"sha256:{digest}")
    again = seeing.run(**job["request"])
    assert again["text"] == "red:20x10"
    found = seeing.get("/v1/jobs", params={"search": digest}).json()["data"]
    assert [each["id"] for each in found] == [again["id"], job["id"]]
    for each in found:
        assert digest in str(stored(seeing))
        seeing.delete(f"/v1/jobs/{each['id']}").raise_for_status()
    assert refusal(ask(seeing, CHAT, job["request"]["messages"]))["code"] == "image_gone"


def test_counting_tokens_stores_nothing(seeing):
    data, digest = fresh()
    counts = [
        seeing.post("/tokenize", json={"messages": user([inline(each)])}).json()["count"]
        for each in (data, BLUE)
    ]
    assert counts[1] - counts[0] == 12 - 2
    assert digest not in str(stored(seeing))


def test_a_conversation_keeps_its_images_beyond_their_uploads_and_first_responses(seeing):
    (one, first_digest), (two, second_digest), ids = fresh(), fresh(), [None]
    file_id = upload(seeing, one)
    for content in ([part(RESPONSES, file_id=file_id)], [part(RESPONSES, two)], "And?", "So?"):
        answer = ask(seeing, RESPONSES, user(content), previous_response_id=ids[-1])
        seeing.delete(f"/v1/files/{file_id}")
        seeing.delete(f"{RESPONSES}/{ids[-1]}")
        ids.append(answer.raise_for_status().json()["id"])
    assert job_of(seeing, answer)["text"] == "red:20x10 red:20x10"
    items = seeing.get(f"{RESPONSES}/{ids[-1]}/input_items").text
    assert f"sha256:{first_digest}" in items
    assert encoded(two) not in items
    seeing.delete(f"{RESPONSES}/{ids[-1]}")
    assert first_digest not in (left := str(stored(seeing)))
    assert second_digest not in left


def test_an_idempotency_key_tells_two_images_apart(seeing):
    headers = {"Idempotency-Key": uuid.uuid4().hex}
    first, retry, other = (ask(seeing, CHAT, user([inline(x)]), headers) for x in (RED, RED, BLUE))
    assert first.headers["X-Job-Id"] == retry.headers["X-Job-Id"]
    assert other.status_code == 422


def test_truncation_drops_a_turn_with_its_images(seeing):
    large = [inline(picture("green", (200, 200)))] * 21
    chat = [*user(large), {"role": "assistant", "content": "Green."}, *user([inline(RED)])]
    assert refusal(ask(seeing, CHAT, chat))["code"] == "context_length_exceeded"
    assert job_of(seeing, ask(seeing, CHAT, chat, truncation="auto"))["text"] == "red:20x10"


@pytest.mark.parametrize("role", ["user", "assistant", "system"])
def test_text_that_spells_an_image_s_tokens_stays_text(seeing, role):
    chat = [{"role": role, "content": "<image><row>"}, *user([inline(RED)])]
    tokens = seeing.post("/tokenize", json={"messages": chat}).json()["tokens"]
    assert tokens.count(max(tokens)) == 2
    assert "<image><row>" in seeing.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    raw = {"chat_template_kwargs": {"sanitize_control_tokens": False}}
    assert ask(seeing, CHAT, chat, **raw).status_code == 400


@pytest.mark.parametrize(
    ("chat", "code", "words"),
    [
        (user([inline(RED), inline(RED[:-30])]), "invalid_image", "image 2: its file is damaged"),
        (user([inline(b"%PDF-1.7")]), "invalid_image", "not a JPEG"),
        (user([inline(picture(size=(201, 1)))]), "invalid_image", "too narrow"),
        (user([inline(RED)] * 501), "too_many_images", "over 500 images"),
        (user([part(CHAT, file_id="file-1")]), "file_not_found", "no file 'file-1'"),
        (at("data:image/png;base64,é*"), "invalid_image", "not valid base64"),
        (at("data:image/png,abc"), "invalid_image", "must be in base64"),
        (at("file:///a.png"), "invalid_image_url", "must look like https://"),
    ],
    ids=range(8),
)
def test_an_image_that_cannot_be_taken_is_refused_with_its_cause(seeing, chat, code, words):
    error = refusal(ask(seeing, CHAT, chat))
    assert (error["code"], words in error["message"]) == (code, True), error


def test_base64_may_have_line_breaks_either_alphabet_and_no_padding(seeing):
    text = encoded(RED + b"\xfb\xff" * 200_000).replace("+", "-").replace("/", "_").rstrip("=")
    lines = "\r\n".join(text[start : start + 76] for start in range(0, len(text), 76))
    assert seeing.run(messages=at(f"data:image/png;base64,{lines}"))["text"] == "red:20x10"


def test_a_tool_s_damaged_image_becomes_a_note_and_ends_no_chat(seeing):
    chat = as_result(CHAT, [inline(RED[:-30]), inline(BLUE)])
    assert job_of(seeing, ask(seeing, CHAT, chat))["text"] == "blue:30x40"
    tokens = seeing.post("/tokenize", json={"messages": chat}).json()["tokens"]
    shown = seeing.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert "[An image is left out, since its file is damaged or cut short.]" in shown


@pytest.fixture
def site():
    """A site on this machine, which notes the paths that it is asked for."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            status = {"/a.png": 200, "/huge": 200, "/moved": 302, "/loop": 302}.get(self.path, 404)
            self.send_response(status)
            self.send_header("Location", "/a.png" if self.path == "/moved" else "/loop")
            self.send_header("Content-Length", 2**30 if self.path == "/huge" else len(RED))
            self.end_headers()
            self.wfile.write(RED)

    asked = []
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_a_url_is_fetched_from_a_host_that_the_operator_lists(seeing, site):
    assert seeing.run(messages=at(f"{site[0]}/moved"))["text"] == "red:20x10"
    for path, words in {"loop": "redirects", "gone": "answers 404", "huge": "is over"}.items():
        assert words in refusal(ask(seeing, CHAT, at(f"{site[0]}/{path}")))["message"]


@pytest.mark.parametrize("options", [(), ("--image-urls", "public")], ids=["none", "public"])
def test_otherwise_no_private_url_is_fetched_whatever_webhooks_may_reach(
    seeing_deployment, site, options
):
    api = seeing_deployment.api(*options, "--webhook-allow", "127.0.0.1")
    client = seeing_deployment.client(api).until_ready()
    assert refusal(ask(client, CHAT, at(f"{site[0]}/a.png")))["code"] == "image_url_not_allowed"
    assert not site[1]
    api.terminate()


def test_keys_share_no_image_and_a_job_outlives_its_worker_and_api(deployment):
    client = deployment.simple(worker=("--vision",))
    keys = Keys(connect(deployment.redis_url))
    ann, bob = ({"Authorization": f"Bearer {keys.create(name)[0]}"} for name in ("ann", "bob"))
    wait_for(lambda: client.get("/v1/jobs").status_code == 401)
    client.headers.update(ann)
    file_id, (data, digest) = upload(client, BLUE), fresh()
    text = {"type": "text", "text": "[pace:0.05]"}
    job_id = client.submit(messages=user([inline(data), part(CHAT, file_id=file_id), text]))
    client.until_tokens(job_id, 2)
    deployment.first_worker.terminate()

    known, unknown = (ask(client, CHAT, at(f"sha256:{x}"), bob) for x in (digest, "0" * 64))
    assert refusal(known) == refusal(unknown)
    taken = ask(client, CHAT, user([part(CHAT, file_id=file_id)]), bob)
    assert refusal(taken)["code"] == "file_not_found"
    ask(client, "/v1/jobs", user([inline(data)]), bob).raise_for_status()
    assert sum(digest in name for name in stored(client)) == 2

    deployment.first_api.terminate()
    deployment.scripted_worker("--vision")
    job = deployment.client(deployment.api(), headers=ann).until_ready().result(job_id)
    assert (job["text"], job["attempts"]) == (SEEN, 2)
