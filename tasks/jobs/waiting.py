"""Why a job waits, when it is for more than its turn."""

from collections.abc import Sequence

from typing_extensions import TypedDict

from tokenspool.tasks.models.model import Offer
from tokenspool.tasks.models.status import Status


class WaitingReasonJson(TypedDict):
    """Why no live worker can run a queued job."""

    code: str
    message: str


def explain_wait(
    model: str, context: int, needs: str, status: str, offered: Sequence[str]
) -> WaitingReasonJson:
    """Say what a job needs that none of its model's live offers has.

    `status` is the model's, as stored, if a supervisor loads it on demand.
    """
    offers, wanted = list(map(Offer.parse, offered)), set(filter(None, needs.split(",")))
    able = [offer.context_length for offer in offers if wanted <= set(offer.abilities)]
    if status and max(able, default=0) >= context:
        seen = Status.loads(status)
        why = f"; {seen.reason}" if seen.reason and seen.state == "loading" else ""
        return {"code": "model_loading", "message": f"It waits for {model} to be loaded{why}."}
    if not offers:
        message = f"No worker serves {model} with this job's weights. It runs once one is started."
        return {"code": "no_worker", "message": message}
    if able:
        message = (
            f"It needs a context of {context:,} tokens, and the longest on offer is {max(able):,}."
            " Start a worker with more, or cancel it and ask for fewer tokens."
        )
        return {"code": "context_too_short", "message": message}
    lacking = min((wanted - set(offer.abilities) for offer in offers), key=len)
    message = f"No worker of {model} supports {' and '.join(sorted(lacking))}. Start one that does."
    return {"code": "unsupported", "message": message}
