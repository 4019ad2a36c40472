"""`tokenspool worker`."""

import argparse
import contextlib
import logging
import os
import sys
import time
from dataclasses import replace
from typing import NoReturn

from tokenspool.commands.server.processes import catch_stop_signals, command_line, own_environment
from tokenspool.commands.server.store_access import not_running
from tokenspool.commands.server.up.settings import JoinSettings, OnDemandSettings, UpSettings
from tokenspool.commands.server.up.storage import running_redis
from tokenspool.errors import StartError
from tokenspool.options import add_options, from_arguments, to_environment
from tokenspool.tasks.config.logs import configure_logging
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.sharing.address import JoinAddress

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    others = ("devices", "config", "redis_memory")
    add_options(parser, WorkerSettings, JoinSettings, UpSettings, OnDemandSettings, without=others)
    parser.add_argument(
        "--on-demand",
        action="store_true",
        help="load and unload this model and the added ones as `up` does",
    )
    parser.add_argument(
        "--publish",
        action="store_true",
        help="only have the model take jobs, which wait for its first worker; this needs no GPU",
    )
    # `--engine auto` gives this where it takes an outside engine only for its speed.
    parser.add_argument("--or-builtin", action="store_true", help=argparse.SUPPRESS)
    parser.epilog = (
        "examples:\n"
        "  tokenspool worker --redis-url redis://localhost --device 0\n"
        "  tokenspool worker --model model.gguf\n"
        "  tokenspool worker --join tokenspool://NAME:SECRET@HOST:PORT/PIN\n"
        "  tokenspool worker --model HuggingFaceTB/SmolLM2-360M-Instruct\n\n"
        "Without --redis-url or --join, it works for the `tokenspool up` that runs in --data-dir."
    )


def run(arguments: argparse.Namespace) -> int:
    settings = from_arguments(WorkerSettings, arguments)
    if arguments.join:
        return _join(settings, arguments)
    if not settings.redis_url:
        up = from_arguments(UpSettings, arguments)
        if not (url := running_redis(up.redis_folder)):
            raise not_running(up.folder)
        settings = replace(settings, redis_url=url)
    configure_logging("worker", settings.log_level, settings.log_format)
    if arguments.publish:
        from tokenspool.workers.publishing import publish_ahead

        publish_ahead(settings)
        return 0
    if arguments.on_demand:
        return _load_on_demand(settings, arguments)
    if given := arguments.given_options & {"--keep-alive", "--model-dir"}:
        raise StartError(f"{min(given)} needs --on-demand")
    # Imported here, so that --help does not wait for it.
    from tokenspool.commands.server.up.engine import check_engine

    settings = check_engine(settings)
    if settings.starts_engine or len(settings.served_names) > 1:
        return _supervise(settings, arguments.or_builtin)
    from tokenspool.workers.main import run_worker

    # What it sets for our libraries, such as their threads' spinning, must not reach an engine.
    variables = dict(os.environ)
    log.info("%s", choice := run_worker(settings))
    os.environ.clear()
    os.environ.update(variables)
    return _start_over(choice.settings, *["--or-builtin"] * choice.is_optional)


def _join(settings: WorkerSettings, arguments: argparse.Namespace) -> int:
    address = JoinAddress.parse(arguments.join)
    for name in ("redis_url", "on_demand", "keep_alive", "model_dir", "celery_events", "publish"):
        if getattr(arguments, name):
            flag = f"--{name.replace('_', '-')}"
            raise StartError(f"{flag} needs all of Redis, so it cannot go with --join; drop one")
    configure_logging("worker", settings.log_level, settings.log_format)
    from tokenspool.commands.server.join import serve_joined

    return serve_joined(replace(settings, redis_url=address.url), arguments)


def _load_on_demand(settings: WorkerSettings, arguments: argparse.Namespace) -> int:
    from tokenspool.commands.server.up.config import ModelList
    from tokenspool.commands.server.up.fork_server import fork_servers
    from tokenspool.commands.server.up.models import ModelSupervisor
    from tokenspool.tasks.start import connect_to_serve

    up, on_demand = (
        from_arguments(UpSettings, arguments),
        from_arguments(OnDemandSettings, arguments),
    )
    should_stop = catch_stop_signals()
    model_list = ModelList.of(settings, up, on_demand)
    with (
        fork_servers([settings]) as servers,
        contextlib.closing(
            ModelSupervisor(model_list, connect_to_serve(settings), servers)
        ) as models,
    ):
        while not should_stop():
            models.keep_running()
            time.sleep(models.pause)
    return 0


def _supervise(settings: WorkerSettings, or_builtin: bool) -> int:
    """Run the engine, and an attached worker for each name, as children."""
    from tokenspool.commands.server.up.devices import place_engine
    from tokenspool.commands.server.up.engine import install_engine
    from tokenspool.commands.server.up.workers import run_for_good
    from tokenspool.tasks.models.registry import Registry
    from tokenspool.tasks.start import connect_to_serve
    from tokenspool.workers.main import marked_loading

    placed = settings
    if settings.starts_engine:
        placed = replace(settings, device=place_engine(settings.device)[0])
    registry = Registry(connect_to_serve(settings))
    with marked_loading(registry, settings.served_name):
        install_engine(placed)

    def unmark() -> None:
        with contextlib.suppress(RedisAwayError):
            registry.mark_loading(settings.served_name, 0)

    should_stop = catch_stop_signals()
    try:
        run_for_good(placed, registry, should_stop, unmark)
    except StartError as error:
        if not or_builtin or should_stop():
            raise
        log.warning("Chose the built-in engine after all: %s", error)
        _start_over(replace(settings, engine="builtin"))
    return 0


def _start_over(settings: WorkerSettings, *flags: str) -> NoReturn:
    """Become a worker with other settings. That frees all that torch holds, a GPU's memory too."""
    variables = own_environment() | to_environment(settings)
    os.execve(sys.executable, [*command_line("worker"), *flags], variables)
