"""Why a job waits, when it is for more than its turn."""

from collections.abc import Sequence

from typing_extensions import TypedDict

from tokenspool.tasks.models.model import Offer


class WaitingReasonJson(TypedDict):
    """Why no live worker can run a queued job."""

    code: str
    message: str


def explain_wait(model: str, context: int, needs: str, offered: Sequence[str]) -> WaitingReasonJson:
    """Say what a job needs that none of its model's live offers has."""
    offers, wanted = list(map(Offer.parse, offered)), set(filter(None, needs.split(",")))
    if not offers:
        message = f"No worker serves {model} with this job's weights. It runs once one is started."
        return {"code": "no_worker", "message": message}
    if able := [offer.context_length for offer in offers if wanted <= set(offer.abilities)]:
        message = (
            f"It needs a context of {context:,} tokens, and the longest on offer is {max(able):,}."
            " Start a worker with more, or cancel it and ask for fewer tokens."
        )
        return {"code": "context_too_short", "message": message}
    lacking = min((wanted - set(offer.abilities) for offer in offers), key=len)
    message = f"No worker of {model} supports {' and '.join(sorted(lacking))}. Start one that does."
    return {"code": "unsupported", "message": message}
