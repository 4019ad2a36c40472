"""Traces, if OpenTelemetry's own variables ask for them. Otherwise its SDK is left alone."""

import logging
import os
from typing import TYPE_CHECKING

from tokenspool.errors import first_line
from tokenspool.tasks.redis.client import RedisClient

if TYPE_CHECKING:
    from tokenspool.web.http.services.tracing.tracer import Tracer

log = logging.getLogger(__name__)


def create_tracer(redis: RedisClient) -> "Tracer | None":
    """Make a tracer, or None. A bad setting only warns, as a cluster may give it to every pod."""
    endpoint_variable, endpoint = _setting("ENDPOINT")
    protocol_variable, protocol = _setting("PROTOCOL")
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if not endpoint or is_disabled or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    if protocol not in ("", "http/protobuf"):
        why = (
            f"{protocol_variable} is {protocol}, and only http/protobuf is spoken. Set that, with"
            " the collector's port for HTTP, which is usually 4318"
        )
    elif not endpoint.lower().startswith(("http://", "https://")):
        why = f"{endpoint_variable} must be a URL, such as http://localhost:4318"
    else:
        try:
            from tokenspool.web.http.services.tracing.tracer import Tracer

            return Tracer(redis)
        except ImportError as error:
            why = (
                f"{endpoint_variable} is set, but {error.name} is not installed. Add the extra"
                " tokenspool[otel]: run `pip install '.[otel]'` in a clone of the repository"
            )
        except (ValueError, RuntimeError) as error:
            why = f"OpenTelemetry refuses its variables: {first_line(error)}"
    log.warning("No traces are sent: %s", why)
    return None


def _setting(name: str) -> tuple[str, str]:
    """Return the name and the value of the variable that decides one of the exporter's settings."""
    own = f"OTEL_EXPORTER_OTLP_TRACES_{name}"
    variable = own if os.environ.get(own) else f"OTEL_EXPORTER_OTLP_{name}"
    return variable, os.environ.get(variable, "").strip()
