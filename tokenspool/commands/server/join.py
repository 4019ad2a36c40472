"""`tokenspool worker --join`: running another machine's model on each device of this one."""

import argparse
import contextlib
import logging
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tokenspool.commands.server.processes import catch_stop_signals
from tokenspool.commands.server.up.config import ModelList
from tokenspool.commands.server.up.fork_server import fork_servers
from tokenspool.commands.server.up.models import ModelSupervisor
from tokenspool.commands.server.up.settings import OnDemandSettings, UpSettings
from tokenspool.errors import StartError
from tokenspool.options import variable
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.models.catalog import Catalog
from tokenspool.tasks.models.options import OF_THE_MODEL, parse_options
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.models.status import Status
from tokenspool.tasks.models.supervision import Demand, Sight, Supervision
from tokenspool.tasks.redis.client import RedisClient
from tokenspool.tasks.sharing.connection import NotAdmittedError
from tokenspool.tasks.start import connect

log = logging.getLogger(__name__)

CHECK_EVERY = 1.0


class AlwaysWanted(Supervision):
    """Has every replica stay loaded. A joined machine has no say in orders, and reads none."""

    def __init__(self) -> None:
        self._stamp = ""

    def look(self, names: Sequence[str]) -> Sight:
        return Sight({}, {}, dict.fromkeys(names, Demand(waiting=1, stamp=self._stamp)))

    def note_published(self, names: Sequence[str], stamp: str) -> None:
        self._stamp = stamp

    def is_catching_up(self, workers: Sequence[str]) -> bool:
        return False

    def report(self, statuses: Mapping[str, Status]) -> None:
        pass

    def fail_jobs(self, names: Sequence[str], reason: str) -> None:
        pass

    def leave(self) -> None:
        pass


def serve_joined(settings: WorkerSettings, arguments: argparse.Namespace) -> int:
    """Serve until told to stop. Raise StartError once the first machine refuses this one."""
    given = {
        name
        for name in OF_THE_MODEL
        if f"--{name}" in arguments.given_options or os.environ.get(variable(name))
    }
    redis = connect(settings.redis_url, patience=0, lease=settings.lease)
    try:
        settings = as_on_first_machine(settings, given, Registry(redis).catalog())
    except RedisAwayError as error:
        raise StartError(str(error)) from error
    log.info("Joined %s, to serve %s", redis.shown, settings.served_name)
    should_stop, check_at = catch_stop_signals(), 0.0
    model_list = ModelList.of(settings, UpSettings(), OnDemandSettings())
    with (
        fork_servers([settings]) as servers,
        contextlib.closing(ModelSupervisor(model_list, redis, servers, AlwaysWanted())) as models,
    ):
        while not should_stop():
            if time.monotonic() >= check_at:
                _check_admitted(redis)
                check_at = time.monotonic() + CHECK_EVERY
            models.keep_running()
            time.sleep(max(models.pause, 0.25 * models.is_ready))
    return 0


def as_on_first_machine(
    settings: WorkerSettings, given: set[str], catalog: Catalog
) -> WorkerSettings:
    """Fill in the model's options that are not given, so that both machines share its jobs."""
    known = {name: report.status().options for name, report in catalog.supervised.items()}
    if "name" in given:
        name = settings.name
    elif "model" in given:
        aliases = (name for name, each in known.items() if each.get("model") == settings.model)
        name = settings.model if settings.model in known else next(aliases, None)
    else:
        name = catalog.default or (min(known) if len(known) == 1 else None)
    if not (theirs := known.get(name or "")):
        if "model" in given:
            return settings
        raise StartError(
            "give the --model to serve here, with its --name if it has one; the first machine"
            f" has {', '.join(catalog.names) or 'none yet'}"
        )
    options = {k: v for k, v in parse_options(theirs).items() if k in {*OF_THE_MODEL} - given}
    if "model" in given and settings.model != theirs["model"]:
        options.pop("revision", None)
    settings = replace(settings, **options)
    if (
        "model" not in given
        and os.path.isabs(settings.model)
        and not os.path.exists(settings.model)
    ):
        raise StartError(
            f"the first machine serves {name} from {settings.model}, which is not on this one;"
            f" copy it here, and give --model COPY --name {settings.served_name}"
        )
    return settings


def _check_admitted(redis: RedisClient) -> None:
    try:
        redis.call("PING")
    except RedisAwayError as error:
        if isinstance(error.__cause__, NotAdmittedError):
            raise StartError(str(error)) from error
