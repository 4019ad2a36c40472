"""What can go wrong with a call to an engine, by what the worker must do about it."""


class EngineError(Exception):
    """The message names the cause, and is fit for a log or a job's error."""


class RefusedError(EngineError):
    """The engine will never take this request. Other requests are not affected."""


class InternalError(EngineError):
    """The engine failed, either on this request alone or for good."""

    was_running = False  # It had accepted the request.


class UnavailableError(EngineError):
    """The engine does not take this request now. A probe tells whether it takes others."""


class EngineAwayError(UnavailableError):
    """It was loading, or could not be reached, so it never saw this request."""


class OverloadedError(UnavailableError):
    pass


class PoolFullError(OverloadedError):
    """Other requests hold the KV pool. It fits any one job, so this passes."""


class MisconfiguredError(UnavailableError):
    """The key, the address or the model's id is wrong."""


class WentDownError(UnavailableError):
    """The engine stopped working as it got this request, which may be the cause."""


class BrokenStreamError(UnavailableError):
    """The engine went away while it ran this request."""


def error_for(status: int, message: str) -> EngineError:
    """Classify an error by its HTTP status, or by the code that it has inside a stream."""
    said = f"{status} {message}".strip()
    # llama-server's slots may share one KV pool. When it is full, every running request gets this.
    if message.startswith("Context size has been exceeded"):
        return PoolFullError(f"it is overloaded ({said})")
    if status == 429:
        return OverloadedError(f"it is overloaded ({said})")
    if status == 503:
        is_loading = "loading" in message.lower()
        return (EngineAwayError if is_loading else OverloadedError)(f"it answers {said}")
    if status in (401, 403):
        return MisconfiguredError(f"it answers {said}; check --engine-key")
    if status in (404, 405) or status < 400:
        return MisconfiguredError(f"it answers {said}; check --engine and --engine-url")
    if status in (408, 502, 504):
        return UnavailableError(f"it answers {said}")
    return RefusedError(message or said) if status < 500 else InternalError(message or said)
