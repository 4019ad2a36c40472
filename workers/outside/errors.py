"""What can go wrong with a call to an engine, by what the worker must do about it."""


class EngineError(Exception):
    """The engine failed on a request that had reached it. If it is down now, that was a crash.

    The message names the cause, and is fit for a log or a job's error.
    """

    # How often in a row a job may get this error from an engine that takes other requests.
    max_tries = 5

    def __init__(self, message: str, hits_all: bool = False):
        """With `hits_all`, the error itself shows that the fault is not one request's alone."""
        super().__init__(message)
        self.hits_all = hits_all


class RefusedError(EngineError):
    """The engine will never take this: the request, the key or the address is wrong."""

    max_tries = 1


class OverloadedError(EngineError):
    """The engine has no room for the request now."""

    # With the default --step-timeout these tries take 90 s, which outlasts a rate limit of a
    # minute.
    max_tries = 12


class UnreachableError(EngineError):
    """The engine was loading, or could not be reached, so it never saw the request."""

    max_tries = 12


def is_failure(error: EngineError) -> bool:
    """Tell whether the engine failed on a request, and did not just turn it away."""
    return type(error) is EngineError


def error_for(status: int, message: str) -> EngineError:
    """Classify an error by its HTTP status, or by the code that it has inside a stream."""
    said = f"{status} {message}".strip()
    # llama-server's slots may share one KV pool. When it is full, every running request gets this.
    if message.startswith("Context size has been exceeded"):
        return OverloadedError(f"it is overloaded ({said})", hits_all=True)
    # Only its words tell the 503 of vLLM's full queue from that of a gateway with a dead engine.
    if status == 429 or "try again later or on a different instance" in message:
        return OverloadedError(f"it is overloaded ({said})")
    if status == 503 and "loading" in message.lower():
        return UnreachableError(f"it answers {said}")
    if status in (401, 403):
        return RefusedError(f"it answers {said}; check --engine-key")
    if status in (404, 405) or status < 400:
        return RefusedError(f"it answers {said}; check --engine and --engine-url")
    if status in (408, 502, 503, 504):
        return EngineError(f"it answers {said}")
    return RefusedError(message or said) if status < 500 else EngineError(message or said)
