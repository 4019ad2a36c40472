import time

import httpx
import pytest

from tests.deployment import take_tokens
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.start import connect

LIMITS = {
    "max_jobs": 3,
    "max_storage": 2_000_000,
    "highest_priority": "low",
    "tokens_per_day": 500,
    "models": ["scripted"],
    "expires_at": 4_000_000_000,
}


def signed(secret):
    return {"Authorization": f"Bearer {secret}"}


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


def test_an_admin_creates_changes_and_revokes_a_key_whose_secret_is_shown_once(locked):
    admin = locked.admin
    made = admin.post("/v1/keys", json={"name": "ann", **LIMITS, "max_storage": "2MB"}).json()
    path, ann = (
        f"/v1/keys/{made['id']}",
        locked.client(locked.first_api, headers=signed(made["key"])),
    )
    assert ann.get("/v1/keys/current").json().items() >= (LIMITS | {"name": "ann"}).items()
    assert refusal(admin.post("/v1/keys", json={"name": "ann"})) == (409, "name_in_use")
    for method, where in [("GET", "/v1/keys"), ("POST", "/v1/keys"), ("PATCH", path)]:
        assert refusal(ann.request(method, where, json={"admin": True})) == (403, "admin_required")

    lifted = dict.fromkeys(LIMITS.keys() - {"max_jobs"})
    admin.patch(path, json=lifted | {"name": "anne"}).raise_for_status()
    expected = lifted | {"max_jobs": 3, "highest_priority": "high", "name": "anne"}
    assert ann.get("/v1/keys/current").json().items() >= expected.items()
    assert refusal(admin.patch(path, json={"max_job": None})) == (400, "unknown_field")

    assert admin.delete("/v1/keys/anne").json()["status"] == "revoked"
    assert ann.get("/v1/keys/current").status_code == 401
    assert refusal(admin.patch(path, json={"max_jobs": 1})) == (409, "key_revoked")
    listed = admin.get("/v1/keys")
    assert admin.get(path).json() in listed.json()["data"]
    assert made["key"] not in listed.text
    assert "digest" not in listed.text


@pytest.mark.parametrize(
    "bad",
    [
        {"name": "a\nb"},
        {"tokens_per_day": -1},
        {"models": []},
        {"max_storage": "much"},
        {"expires_at": "2020-01-01"},
        {"expires_at": "soon"},
        {"expires_at": 1_800_000_000_000},
        {"budget": 5},
    ],
)
def test_a_bad_limit_is_refused_by_its_name(locked, bad):
    response = locked.admin.post("/v1/keys", json={"name": "bad"} | bad)
    assert (response.status_code, response.json()["error"]["param"]) == (400, *bad)


def test_an_expired_key_loses_its_streams_and_tokens_until_it_is_extended(locked, user):
    ann = user()
    job = ann.post("/v1/jobs", json={"prompt": "[hold:1]", "max_tokens": 20}).json()
    with ann.follow(job["id"]) as events:
        take_tokens(events, 1)
        locked.keys.update(ann.key, expires_at=time.time() + 0.6)
        with pytest.raises(httpx.TransportError):
            list(events)
    assert refusal(ann.get("/v1/jobs")) == (401, "invalid_api_key")
    assert refusal(locked.anonymous.post(job["cancel_url"])) == (401, "invalid_token")
    path = f"/v1/keys/{ann.key.id}"
    assert locked.admin.get(path).json()["status"] == "expired"
    assert locked.admin.patch(path, json={"expires": "1d"}).json()["status"] == "active"
    assert ann.cancel(job["id"])["status"] == "cancelled"


def test_a_stored_key_that_the_server_is_started_with_keeps_its_limits_and_can_be_revoked(
    deployment,
):
    deployment.redis()
    keys = Keys(connect(deployment.redis_url))
    (anns, _), (mine, _) = keys.create("ann", max_jobs=3), keys.create("me", admin=True)
    api = deployment.api("--api-key", anns)
    ann, me = (deployment.client(api, headers=signed(secret)) for secret in (anns, mine))
    current = ann.get("/v1/keys/current").json()
    assert (current["name"], current["admin"], current["max_jobs"]) == ("ann", False, 3)
    assert refusal(me.delete("/v1/keys/me")) == (409, "last_admin_key")
    me.delete("/v1/keys/ann").raise_for_status()
    assert refusal(ann.get("/v1/jobs")) == (401, "invalid_api_key")


def test_the_first_key_is_an_admins_and_locks_the_server_for_good(deployment):
    deployment.redis()
    mark = deployment.folder / "mark"
    http = deployment.client(api := deployment.api("--locked-file", str(mark)))
    current = http.get("/v1/keys/current").json()
    assert (current["id"], current["admin"], current["keys_required"]) == (None, True, False)
    assert refusal(http.post("/v1/keys", json={"name": "ann"})) == (400, "first_key_not_admin")
    assert not mark.exists()

    made = http.post("/v1/keys", json={"name": "me", "admin": True}).json()
    assert "every request needs a key" in made["notice"]
    assert mark.exists()
    assert http.get("/v1/jobs").status_code == 401
    me = deployment.client(api, headers=signed(made["key"]))
    assert refusal(me.delete("/v1/keys/me")) == (409, "last_admin_key")
    assert refusal(me.patch("/v1/keys/me", json={"admin": False})) == (409, "last_admin_key")
    Keys(connect(deployment.redis_url)).create("deputy", admin=True)
    assert me.delete("/v1/keys/me").json()["status"] == "revoked"
