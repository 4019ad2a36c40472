"""Which calls a client's own retry may rejoin, if the API process that held them dies."""

from collections.abc import Sequence
from typing import Any

from flask import request

from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.submits import CallNote
from tokenspool.tasks.jobs.view import is_turn
from tokenspool.web.http.services import services
from tokenspool.web.submit.intake import call_digest

# OpenAI's and Anthropic's packages send it: 0 at first, then the number of the retry.
RETRY_COUNT = "x-stainless-retry-count"
# A smaller request is simply embedded again, which costs less than a note for every such call.
MIN_INPUT_TOKENS = 4096


def note_for(jobs: Sequence[NewJob], body: dict[str, Any]) -> CallNote | None:
    """Return a note for a call whose client is known to retry with no Idempotency-Key.

    Coding agents, which always offer tools, retry in loops of their own, and count nothing.
    """
    count, view = request.headers.get(RETRY_COUNT), jobs[0].view
    is_agent = is_turn(view) and "calls" in view["reading"]
    is_quick = jobs[0].spec.kind != "generate" and len(jobs[0].spec.prompt) < MIN_INPUT_TOKENS
    if request.headers.get("Idempotency-Key") or is_quick or not (count or is_agent):
        return None
    return CallNote(call_digest(body), services().heartbeat.id, is_agent or count != "0")
