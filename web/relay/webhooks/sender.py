"""Delivering the events that are due. Any number of API processes share the work."""

import base64
import hashlib
import hmac
import logging
import random
import time
from contextlib import suppress
from functools import partial
from http.client import HTTPException

import gevent
from gevent.pool import Pool

from tokenspool.errors import first_line
from tokenspool.tasks.config.settings import ApiSettings
from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.periodic import repeat
from tokenspool.tasks.redis.client import RedisClient
from tokenspool.tasks.webhooks.deliveries import MAX_CONCURRENT_TRIES, Deliveries, Delivery, Outcome
from tokenspool.tasks.webhooks.webhook import signing_key
from tokenspool.web.http.request.wire import response_id, wire_json
from tokenspool.web.relay.webhooks.guard import permits
from tokenspool.web.relay.webhooks.post import ForbiddenTargetError, post

log = logging.getLogger(__name__)

POLL_EVERY = 0.2
MAX_DELIVERIES_PER_CALL = 10
MAX_TRY_SECONDS = 15
MAX_PAUSE = 3600
GONE = 410


class WebhookSender:
    def __init__(self, redis: RedisClient, settings: ApiSettings):
        self._deliveries = Deliveries(redis)
        self._settings = settings
        self._tries = Pool(MAX_CONCURRENT_TRIES)

    def start(self) -> None:
        """Start delivering. A process that cannot sign leaves the events to one that can."""
        if self._settings.webhook_secret:
            repeat(self._send_due, POLL_EVERY)

    def _send_due(self) -> None:
        while most := min(MAX_DELIVERIES_PER_CALL, self._tries.free_count()):
            due = self._deliveries.take(most, MAX_TRY_SECONDS + 5, self._tries.free_count())
            for delivery in due:
                self._tries.spawn(self._deliver, delivery)
            if len(due) < most:
                return
            gevent.sleep(0.005)

    def _deliver(self, delivery: Delivery) -> None:
        try:
            outcome, error = self._try(delivery)
        except Exception:
            # A try that is never reported would come due again for ever.
            log.exception("Its webhook could not be sent", extra={"job": delivery.id})
            outcome, error = "pending", "The server failed. Its log has the cause."
        with suppress(RedisAwayError):
            pause = pause_after(delivery.attempt)
            if self._deliveries.report(delivery, outcome, error, pause) == "failed":
                log.warning("Its webhook is given up: %s", error, extra={"job": delivery.id})

    def _try(self, delivery: Delivery) -> tuple[Outcome, str | None]:
        url = delivery.webhook.url
        headers, body = signed_event(delivery, self._settings.webhook_secret)
        try:
            with gevent.Timeout(MAX_TRY_SECONDS, TimeoutError(f"no answer in {MAX_TRY_SECONDS} s")):
                status = post(url, headers, body, partial(permits, self._settings, url))
        except ForbiddenTargetError as error:
            return "failed", str(error)
        except OSError as error:
            return "pending", f"The receiver could not be reached: {first_line(error)[:200]}"
        except (HTTPException, ValueError):
            # The error is not quoted, since that would show a caller what some other service says.
            return "pending", "The receiver's answer was not HTTP."
        if 200 <= status < 300:
            return "delivered", None
        note = " Redirects are not followed." if 300 <= status < 400 else ""
        return "failed" if status == GONE else "pending", f"The receiver answered {status}.{note}"


def signed_event(delivery: Delivery, secret: str) -> tuple[dict[str, str], bytes]:
    """Build a delivery's headers and body.

    Every try has the same id and body, and a fresh signature.
    """
    event_id = f"evt_{hashlib.sha256(delivery.id.encode()).hexdigest()[:32]}"
    kind, subject, status = delivery.webhook.kind, delivery.id, delivery.status
    if kind == "response":
        subject = response_id(subject)
        status = "incomplete" if delivery.finish_reason == "length" else status
    body = wire_json(
        {
            "id": event_id,
            "object": "event",
            "type": f"{kind}.{status}",
            "created_at": delivery.created_at,
            "data": {"id": subject, "metadata": delivery.metadata},
        }
    )
    sent_at = str(int(time.time()))
    digest = hmac.digest(signing_key(secret), f"{event_id}.{sent_at}.{body}".encode(), "sha256")
    headers = {
        "Content-Type": "application/json",
        "User-Agent": "tokenspool",
        "webhook-id": event_id,
        "webhook-timestamp": sent_at,
        "webhook-signature": f"v1,{base64.b64encode(digest).decode()}",
    }
    return headers, body.encode()


def pause_after(attempt: int) -> float:
    """Return the seconds until the next try: exponential backoff, with jitter.

    The jitter keeps a receiver that comes back from being met by every event at once.
    """
    return min(2.0 ** min(attempt - 1, 20), MAX_PAUSE) * random.uniform(0.8, 1)
