"""The client's usage, keys and models: their requests and answers, apart from how they are sent."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime
from typing import Any, Literal, TypedDict

from tokenspool.client.calls import Call, in_path
from tokenspool.client.data import ApiKey, DailyUsage, Model

Keys = list[ApiKey]
Models = list[Model]
UsageRows = list[DailyUsage]


class UsageFilter(TypedDict, total=False):
    """Days are in UTC, and `end` is included. By default, the last 30."""

    start: date | str | None
    end: date | str | None
    key: str | None
    model: str | None


class KeyFields(TypedDict, total=False):
    """A key's limits. None is no limit."""

    admin: bool
    max_jobs: int | None
    max_storage: int | str | None
    highest_priority: Literal["high", "normal", "low"] | None
    tokens_per_day: int | None
    models: Sequence[str] | None
    expires_at: datetime | date | float | str | None


class KeyChanges(KeyFields, total=False):
    name: str


def usage_call(wanted: Mapping[str, Any]) -> Call:
    days = {name: f"{day:%Y-%m-%d}" for name, day in wanted.items() if isinstance(day, date)}
    query = {name: value for name, value in {**wanted, **days}.items() if value}
    return Call("GET", "/v1/usage", {"params": query})


def key_call(method: str, key: str | None = None, fields: Mapping[str, Any] | None = None) -> Call:
    path = "/v1/keys" if key is None else f"/v1/keys/{in_path(key)}"
    if fields is None:
        return Call(method, path)
    if isinstance(end := fields.get("expires_at"), date):
        fields = {
            **fields,
            "expires_at": end.timestamp() if isinstance(end, datetime) else str(end),
        }
    return Call(method, path, {"json": fields})


def list_models_call() -> Call:
    return Call("GET", "/v1/models?all=true")


def add_model_call(options: Mapping[str, Any]) -> Call:
    return Call("POST", "/v1/models", {"json": options})


def steer_model_call(name: str, verb: Literal["load", "unload"]) -> Call:
    return Call("POST", f"/v1/models/{in_path(name)}/{verb}")
