"""The tokenspool command, and the Python client: `from tokenspool import Client, AsyncClient`."""

import importlib
from typing import TYPE_CHECKING

from tokenspool.client.data import (
    ApiKey,
    Batch,
    BatchResult,
    DailyUsage,
    End,
    Event,
    Job,
    Model,
    Ranked,
    Token,
    Usage,
)
from tokenspool.client.errors import (
    ApiError,
    BatchFailedError,
    JobFailedError,
    TokenspoolError,
    UnreachableError,
    WaitTimeoutError,
)
from tokenspool.client.images import image_part

__version__ = "0.2.0"

__all__ = [
    "ApiError",
    "ApiKey",
    "AsyncClient",
    "Batch",
    "BatchFailedError",
    "BatchResult",
    "Client",
    "DailyUsage",
    "End",
    "Event",
    "Job",
    "JobFailedError",
    "Model",
    "Ranked",
    "Token",
    "TokenspoolError",
    "UnreachableError",
    "Usage",
    "WaitTimeoutError",
    "image_part",
]

if TYPE_CHECKING:
    from tokenspool.client.asynchronous import AsyncClient
    from tokenspool.client.blocking import Client
else:

    def __getattr__(name: str) -> type:
        """Import a client on first use, since the API must patch `ssl` before that is loaded."""
        if module := {"Client": "blocking", "AsyncClient": "asynchronous"}.get(name):
            return getattr(importlib.import_module(f"tokenspool.client.{module}"), name)
        raise AttributeError(f"module 'tokenspool' has no attribute {name!r}")
