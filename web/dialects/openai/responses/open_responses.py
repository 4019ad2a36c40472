"""The few places where the Open Responses specification contradicts OpenAI's API.

Its clients send a header, and get its forms. The events' numbers are the same either way.
"""

from typing import Any

HEADER = "OpenResponses-Version"
EFFORTS = {"minimal": "low", "max": "xhigh"}


def restate_event(event: dict[str, Any]) -> dict[str, Any]:
    own = {"response": restate(event["response"])} if "response" in event else {}
    return event | own | {"type": event["type"].replace(".reasoning_text.", ".reasoning.")}


def restate(response: Any) -> Any:
    form, reasoning = response["text"]["format"], response["reasoning"]
    # The specification's type has no room for the schema itself.
    form = form | {"schema": None} if "schema" in form else form
    effort = EFFORTS.get(reasoning["effort"], reasoning["effort"])
    return response | {"text": {"format": form}, "reasoning": reasoning | {"effort": effort}}
