import pytest

from tests.deployment import Deployment

APP = "https://app.example"
JOB = {"prompt": "a", "max_tokens": 1}


@pytest.fixture(scope="module")
def keyless(redis_program):
    with Deployment() as rig:
        yield rig.simple("--cors-origin", APP, "--allowed-host", "LLM.example")


def preflight(http, origin):
    asked = {"Method": "POST", "Headers": "authorization, idempotency-key"}
    headers = {f"Access-Control-Request-{name}": value for name, value in asked.items()}
    return http.options("/v1/jobs", headers=headers | {"Origin": origin})


@pytest.mark.parametrize(
    "host", ["localhost:80", "LOCALHOST.", "a.localhost", "[::1]:8", "192.0.2.1", "llm.example:443"]
)
def test_with_no_key_it_answers_to_addresses_and_its_own_names(keyless, host):
    assert keyless.get("/v1/jobs", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    "host", ["other.example", "localhost.example", "127.0.0.1.example", "a.llm.example"]
)
def test_with_no_key_it_refuses_other_names(keyless, host):
    response = keyless.get("/v1/jobs", headers={"Host": host, "Origin": f"http://{host}"})
    assert response.status_code == 403
    assert "--allowed-host" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "origin", ["https://other.example", "null", "http://127.0.0.1:1", "http://app.example"]
)
def test_with_no_key_a_foreign_page_cannot_submit(keyless, origin):
    body = JOB | {"metadata": {"from": "stranger"}}
    response = keyless.post("/v1/jobs", json=body, headers={"Origin": origin})
    assert (response.status_code, response.json()["error"]["code"]) == (403, "origin_not_allowed")
    assert "Access-Control-Allow-Origin" not in response.headers
    assert keyless.get("/v1/jobs?metadata.from=stranger").json()["data"] == []


def test_with_no_key_its_own_and_listed_pages_can_submit(keyless):
    for origin in (keyless.url, APP, "https://llm.example"):
        assert keyless.post("/v1/jobs", json=JOB, headers={"Origin": origin}).status_code == 202


def test_a_listed_origin_passes_the_preflight_and_can_read_errors(locked):
    allowed = preflight(locked.anonymous, APP)
    assert allowed.status_code == 204
    assert allowed.headers["Access-Control-Allow-Headers"] == "authorization, idempotency-key"
    refused = locked.anonymous.get("/v1/jobs", headers={"Origin": APP})
    assert refused.status_code == 401
    for response in (allowed, refused):
        assert response.headers["Access-Control-Allow-Origin"] == APP
        assert response.headers["Vary"] == "Origin"


def test_with_a_key_any_name_is_answered_but_cors_stays_by_list(locked):
    headers = {"Host": "other.example", "Origin": "https://other.example"}
    answered = locked.admin.get("/v1/jobs", headers=headers)
    refused = preflight(locked.anonymous, headers["Origin"])
    assert (answered.status_code, refused.status_code) == (200, 403)
    assert not any("Access-Control-Allow-Origin" in each.headers for each in (answered, refused))
