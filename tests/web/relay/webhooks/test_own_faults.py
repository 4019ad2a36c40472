from types import SimpleNamespace

from tokenspool.tasks.config.settings import ApiSettings
from tokenspool.web.relay.webhooks.sender import WebhookSender


def test_a_try_that_fails_in_the_server_is_reported_so_that_it_is_given_up_in_the_end(caplog):
    sender, reports = WebhookSender(None, ApiSettings()), []
    sender._deliveries = SimpleNamespace(report=lambda *report: reports.append(report[1:3]))
    sender._deliver(SimpleNamespace(id="job_1", attempt=1, webhook=None))
    assert reports == [("pending", "The server failed. Its log has the cause.")]
    assert "could not be sent" in caplog.text
