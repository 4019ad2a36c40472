"""A delivery as an event, signed by Standard Webhooks."""

import base64
import hashlib
import hmac
import time

from tokenspool.tasks.webhooks.deliveries import Delivery
from tokenspool.tasks.webhooks.webhook import signing_key
from tokenspool.web.http.request.wire import response_id, wire_json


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
