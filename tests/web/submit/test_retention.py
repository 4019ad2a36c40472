import pytest

from tests.deployment import Deployment
from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import ApiSettings
from tokenspool.web.http.request.errors import ApiError
from tokenspool.web.submit.intake import retention_of

CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
BODIES = {
    "/v1/jobs": CHAT,
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "hi", "max_tokens": 1},
    "/v1/responses": {"input": "hi", "max_output_tokens": 1},
}


@pytest.fixture(scope="module")
def http(redis_program):
    with Deployment() as deployment:
        yield deployment.simple("--retention", "1h", "--max-retention", "30d")


@pytest.mark.slow
@pytest.mark.parametrize("route", BODIES)
def test_a_job_is_kept_as_long_as_it_asks_within_the_bound(http, route):
    for asked, seconds in ((None, 3600), (600, 600), ("30d", 30 * 86400)):
        answer = http.post(route, json=BODIES[route] | {"retention": asked, "timeout": "1h"})
        job = http.result(answer.headers["X-Job-Id"])
        assert job["expires_at"] - job["finished_at"] == pytest.approx(seconds)
    for asked, reason in (("31d", "at most 30d"), ("soon", "a time such as"), (0, "1")):
        error = http.post(route, json=BODIES[route] | {"retention": asked}).json()["error"]
        assert (error["param"], reason in error["message"]) == ("retention", True)


def test_the_bound_is_the_default_retention_unless_the_operator_raises_it():
    assert retention_of(60, ApiSettings()) == 60
    with pytest.raises(ApiError, match=r"is 25h, and .* at most 1d.* --max-retention"):
        retention_of(90_000, ApiSettings())
    with pytest.raises(StartError, match="below --retention"):
        ApiSettings(max_retention=60)
