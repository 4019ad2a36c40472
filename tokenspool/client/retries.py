"""Whether to try a request again, and how soon."""

import logging
import math
import random
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

import httpx2

from tokenspool.client.errors import ApiError, UnreachableError, WaitTimeoutError

log = logging.getLogger("tokenspool.client")

PASSING = (408, 429, 502, 503, 504)
FIRST_PAUSE = 0.1
LONGEST_PAUSE = 3.0

Trouble = httpx2.Response | httpx2.TransportError


@dataclass
class Contact:
    """What a client's requests share."""

    url: str  # without a password, for messages
    patience: float
    first_patience: float
    has_answered: bool = False


class Retries:
    """Those of one request or stream. Patience counts from the first failure in a row."""

    def __init__(self, contact: Contact, deadline: float = math.inf):
        self._contact = contact
        self._deadline = deadline
        self._failing_since: float | None = None
        self._pause = FIRST_PAUSE

    def succeeded(self) -> None:
        self._contact.has_answered = True
        self._failing_since, self._pause = None, FIRST_PAUSE

    def pause_after(self, trouble: Trouble) -> float:
        """Seconds until the next try. It raises when there should be none."""
        contact, now = self._contact, time.monotonic()
        pause = self._pause * random.uniform(0.5, 1)
        self._pause = min(2 * self._pause, LONGEST_PAUSE)
        error: Exception
        if isinstance(trouble, httpx2.Response):
            contact.has_answered, error = True, refusal(trouble)
            if trouble.status_code not in PASSING:
                raise error
            pause += _retry_after(trouble.headers.get("Retry-After", ""))
        else:
            reason = str(trouble) or type(trouble).__name__
            error = UnreachableError(f"Cannot reach {contact.url}: {reason}")
            error.__cause__ = trouble
            # A request that was sent may have been carried out, so its answer is worth the wait.
            if not isinstance(trouble, httpx2.ConnectError | httpx2.ConnectTimeout):
                contact.has_answered = True
        is_first = self._failing_since is None
        since = self._failing_since = self._failing_since or now
        if now + pause - since > (
            contact.patience if contact.has_answered else contact.first_patience
        ):
            raise error
        if now + pause > self._deadline:
            raise WaitTimeoutError(f"The time to wait is over. {error}") from error
        if is_first:
            log.info("%s (trying again)", error)
        return pause


def refusal(response: httpx2.Response) -> ApiError:
    with suppress(ValueError, KeyError, TypeError):
        error = response.json()["error"]
        return ApiError(response.status_code, error["code"], error["message"], error["param"])
    return not_ours(response)


def not_ours(response: httpx2.Response) -> ApiError:
    where = response.url.copy_with(userinfo=b"", query=None)
    message = f"{where} answered {response.status_code} {response.reason_phrase}"
    if location := response.headers.get("Location"):
        message += f" and points to {location}"
    return ApiError(
        response.status_code, "unexpected_answer", f"{message}, not as tokenspool does."
    )


def _retry_after(header: str) -> float:
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return 0.0
