"""Asking for models to be added, loaded, unloaded and removed.

A supervisor is the process that starts and stops workers: `up`, or `worker --on-demand`. It reads
these orders from the store, and reports there where each model stands. A job needs none of this:
submitting one for an unloaded model loads that model.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tokenspool.tasks.config.settings import YEAR
from tokenspool.tasks.models.catalog import Catalog
from tokenspool.tasks.models.options import (
    MAX_MODELS,
    ModelOptionError,
    check_for_callers,
    dump_options,
    parse_options,
)
from tokenspool.tasks.models.registry import Registry, Removal
from tokenspool.tasks.models.status import Report, Status
from tokenspool.tasks.redis.client import RedisClient

LOOK_EVERY = 0.05
# A worker that is told to stop is killed after ten seconds, and so is its engine.
STOP_SECONDS = 25


class NotOnDemandError(Exception):
    """No supervisor can act on an order. The message is fit for a user."""


class OnDemand:
    """Only `statuses`, `status`, `follow`, `load` and `keep_alive` are for keys that are no admins.

    A name may be a model's whole name or its last part. Each call raises `ModelChoiceError` if it
    means no single model, and `RedisAwayError` in an outage.
    """

    def __init__(self, redis: RedisClient):
        self._redis = redis
        self._registry = Registry(redis)

    def statuses(self) -> dict[str, Status]:
        """Return where every model stands, by name, also those that have never been loaded.

        `Catalog.status` gives the same, beside the listings of the models that take jobs.
        """
        catalog = self._registry.catalog()
        return {name: catalog.status(name) for name in catalog.names}

    def status(self, name: str) -> Status:
        catalog = self._registry.catalog()
        return catalog.status(catalog.whole_name(name))

    def add(self, options: Mapping[str, Any], by_operator: bool = False) -> str:
        """Put a model on the list, and return its name at once. `follow` then shows its progress.

        `options` are a worker's, as in a config's table: `{"model": "REPO:Q4_K_M", "name": "x"}`.
        The model is downloaded and loaded once, which publishes it. Adding it again looks for a
        newer revision and goes on with a broken download; with only `model`, it keeps its options.
        Raises `ModelOptionError`, or `NotOnDemandError` if no supervisor runs. `by_operator` is
        for the command line on the server, which may give every option, and before `up` runs.
        """
        parsed = parse_options(options)
        if not by_operator:
            check_for_callers(parsed)
        name: str = parsed.get("name") or parsed["model"]
        is_bare = parsed.keys() <= {"model", "name"}
        stored = dump_options(parsed)
        refusal = self._redis.run(
            "models/add", name, stored, parsed["model"], int(is_bare), int(by_operator), MAX_MODELS
        )
        if refusal == "no_supervisor":
            raise NotOnDemandError(
                "Nothing here loads models on demand. Start `tokenspool up`, or"
                " `tokenspool worker --on-demand`."
            )
        if refusal == "configured":
            raise ModelOptionError(
                f"{name} is on the server's command line or in its config; change it there, or"
                " give this one another name"
            )
        if refusal:
            raise ModelOptionError(f"{MAX_MODELS} models are the limit; remove one first")
        return name

    def load(self, name: str, retry: bool = False) -> str:
        """Have a model loaded as a job would, and return its whole name.

        It takes its turn like any job, so any key may ask. A model that has failed is tried again
        only with `retry`, which is for admins. For one that has a worker of its own, nothing
        happens. Raises `NotOnDemandError` if it has none and none can be started.
        """
        catalog = self._registry.catalog()
        state = catalog.status(name := catalog.whole_name(name)).state
        if state == "unloaded" or (name in catalog.supervised and (retry or state != "failed")):
            self._order(catalog, name, "load")
        return name

    def unload(self, name: str) -> str:
        """Have a model's workers stopped now, wait for that, and return its whole name.

        Its open jobs lose nothing, and load it again. To unload it after them, use `keep_alive`
        with 0. Raises `NotOnDemandError` if no supervisor started its workers.
        """
        catalog = self._registry.catalog()
        self._order(catalog, name := catalog.whole_name(name), "unload")
        self._wait_while(name, lambda report: report.is_behind)
        return name

    def keep_alive(self, name: str, seconds: float) -> None:
        """Unload a model once it has had no job for `seconds`, or with less than 0, when needed.

        That holds in place of `--keep-alive` until it is next unloaded. Call it after submitting
        the request's job, or 0 may unload the model first. It is for admins
        only: a short time would cost other keys a load, and a long one the operator's memory.
        """
        if not math.isnan(seconds):
            milliseconds = round(min(seconds, YEAR) * 1000) if seconds >= 0 else -1
            name = self._registry.catalog().whole_name(name)
            self._redis.run("models/keep_alive", name, milliseconds)

    def follow(self, name: str) -> Iterator[Status]:
        """Yield a model's status at each change and each second, while it is on its way.

        The last status is `loaded`, `unloaded` or `failed`. Closing the iterator stops nothing.
        """
        last, due = None, 0.0
        while True:
            status = self.status(name)
            if status.state not in ("loading", "downloading"):
                yield status
                return
            if status != last or time.monotonic() > due:
                last, due = status, time.monotonic() + 1
                yield status
            time.sleep(LOOK_EVERY)

    def remove(self, name: str) -> Removal:
        """Take a model off the list, wait for its workers to stop, and fail its waiting jobs.

        Its files stay in the hub's cache. One of a command line or config is back at the next
        start. Raises `ModelInUseError` if it has a worker that no supervisor started.
        """
        catalog = self._registry.catalog()
        if base := catalog.status(name := catalog.whole_name(name)).base:
            raise NotOnDemandError(f"{name} is an adapter of {base}, and goes only with that.")
        self._redis.run("models/order", name, "remove")
        self._wait_while(name, lambda _: True)
        return self._registry.forget(name)

    def _order(self, catalog: Catalog, name: str, verb: str) -> None:
        if name not in catalog.supervised:
            raise NotOnDemandError(
                f"No running `tokenspool up` has {name} on its list, so nothing can {verb} it."
                " Add it with `tokenspool models add`."
            )
        self._redis.run("models/order", name, verb)

    def _wait_while(self, name: str, is_pending: Callable[[Report], bool]) -> None:
        give_up_at = time.monotonic() + STOP_SECONDS
        while report := self._registry.catalog().supervised.get(name):
            if not is_pending(report) or time.monotonic() > give_up_at:
                return
            time.sleep(LOOK_EVERY)
