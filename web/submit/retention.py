"""How long a job is kept after its end."""

from tokenspool.tasks.config.settings import ApiSettings
from tokenspool.units import show_seconds
from tokenspool.web.http.request.errors import invalid


def retention_of(asked: float | None, settings: ApiSettings) -> float:
    """Return the seconds that a request asks for, or the default. Raise a 400 beyond the bound."""
    most = settings.max_retention or settings.retention
    if asked and asked > most:
        raise invalid(
            "retention",
            f"retention is {show_seconds(asked)}, and this server keeps a job for at most"
            f" {show_seconds(most)}. Its operator can raise --max-retention.",
        )
    return asked or settings.retention
