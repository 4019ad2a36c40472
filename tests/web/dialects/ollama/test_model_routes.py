import ollama
import pytest

from tests.scripted_worker import scripted_model
from tests.web.dialects.ollama.clients import client_of, refusal
from tests.web.dialects.openai.clients import saying
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.models.model import Offer
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.models.status import Status
from tokenspool.tasks.models.supervision import Supervision
from tokenspool.tasks.start import connect


def test_the_package_lists_and_shows_a_model(http, client):
    [listed], [loaded] = client.list().models, client.ps().models
    assert (listed.model, len(listed.digest)) == ("scripted:latest", 64)
    assert (loaded.digest, loaded.context_length, loaded.size_vram) == (listed.digest, 8192, 0)
    shown = client.show(listed.model)
    assert shown.capabilities == ["completion", "tools"]
    assert shown.modelinfo[shown.modelinfo["general.architecture"] + ".context_length"] == 8192
    assert shown.template == scripted_model().name.chat_template
    assert http.head("/").status_code == http.head("/api/tags").status_code == 200
    assert http.get("/api/version").json()["version"].count(".") == 2


@pytest.mark.slow
def test_a_real_model_has_its_family_size_and_precision(tiny_http):
    with client_of(tiny_http) as client:
        [listed], [loaded] = client.list().models, client.ps().models
        info = client.show("tiny").modelinfo
    details = listed.details
    assert (details.format, details.family, details.quantization_level) == (
        "safetensors",
        "llama",
        "F32",
    )
    assert details.parameter_size == f"{info['general.parameter_count'] / 1e6:.2f}M"
    assert 4 * info["general.parameter_count"] == pytest.approx(listed.size, rel=0.1)
    assert listed.size < loaded.size


def test_errors_are_in_ollamas_form_even_where_there_is_no_route(http):
    for path in ("chat", "generate", "show"):
        assert "These are: scripted" in refusal(http.post(f"/api/{path}", json={"model": "a"}), 404)
    assert "tokenspool models add" in refusal(http.post("/api/create", json={}), 404)
    assert "not valid JSON" in refusal(http.post("/api/chat", content="{"))
    assert "model is required" in refusal(http.request("DELETE", "/api/delete", json={}))
    refusal(http.get("/api/chat"), 405)


def test_a_model_whose_worker_was_started_by_hand_loads_at_once_and_cannot_be_unloaded(client):
    assert client.generate("scripted").done_reason == client.chat("scripted").done_reason == "load"
    assert client.pull("scripted").status == "success"
    for change in (
        lambda: client.generate("scripted", keep_alive=0),
        lambda: client.delete("scripted"),
        lambda: client.pull("hf.co/a/b"),
    ):
        with pytest.raises(ollama.ResponseError) as raised:
            change()
        assert raised.value.status_code == 409


def test_a_key_has_its_limits_and_only_an_admin_pulls_deletes_or_unloads(deployment):
    anonymous = deployment.simple("--api-key", "the-admin-key")
    redis = connect(deployment.redis_url)
    Registry(redis).publish(scripted_model("idle"), Offer(100))
    secret, _ = Keys(redis).create("user", max_jobs=1)
    user = deployment.client(deployment.first_api, headers={"Authorization": f"Bearer {secret}"})
    assert "Send an API key" in refusal(anonymous.get("/api/tags"), 401)
    for method, path in (("POST", "pull"), ("DELETE", "delete"), ("POST", "chat")):
        body = {"model": "idle", "keep_alive": 0}
        assert "admin" in refusal(user.request(method, f"/api/{path}", json=body), 403)
    asked = {"model": "scripted", "messages": saying("a")}
    assert user.post("/api/chat", json=asked).status_code == 200
    waiting = user.submit("a", model="idle")
    assert "1 unfinished jobs" in refusal(user.post("/api/chat", json=asked), 429)
    assert "1 unfinished jobs" in refusal(user.post("/api/chat", json={"model": "idle"}), 429)

    with client_of(anonymous, headers={"Authorization": "Bearer the-admin-key"}) as admin:
        assert [each.model for each in admin.list().models] == ["scripted:latest", "idle:latest"]
        assert [each.model for each in admin.ps().models] == ["scripted:latest"]
        assert admin.delete("idle:latest").status == "success"
        assert len(admin.list().models) == 1
    assert user.job(waiting)["error"]["code"] == "model_removed"


def test_a_key_that_is_no_admin_cannot_restart_a_failed_download(deployment):
    deployment.simple("--api-key", "the-admin-key")
    redis = connect(deployment.redis_url)
    secret, _ = Keys(redis).create("user")
    user = deployment.client(deployment.first_api, headers={"X-Api-Key": secret})
    supervisor = Supervision(redis)
    supervisor.report({"broken": Status("failed", "the download broke")})
    answer = user.post("/api/generate", json={"model": "broken"})
    assert "the download broke" in refusal(answer, 503)
    assert not supervisor.look(["broken"]).demands["broken"].order
