"""`tokenspool worker`."""

import argparse
from dataclasses import replace

from tokenspool.commands.server.store_access import not_running
from tokenspool.commands.server.up.settings import UpSettings
from tokenspool.commands.server.up.storage import running_redis
from tokenspool.options import add_options, from_arguments
from tokenspool.tasks.config.logs import configure_logging
from tokenspool.tasks.config.settings import WorkerSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, WorkerSettings, UpSettings, without=("devices", "config", "redis_memory"))
    parser.epilog = (
        "examples:\n"
        "  tokenspool worker --redis-url redis://localhost --device 0\n"
        "  tokenspool worker --engine llama-server --model model.gguf\n"
        "  tokenspool worker --model HuggingFaceTB/SmolLM2-360M-Instruct\n\n"
        "Without --redis-url, it joins the `tokenspool up` that runs in --data-dir."
    )


def run(arguments: argparse.Namespace) -> int:
    settings = from_arguments(WorkerSettings, arguments)
    if not settings.redis_url:
        up = from_arguments(UpSettings, arguments)
        if not (url := running_redis(up.redis_folder)):
            raise not_running(up.folder)
        settings = replace(settings, redis_url=url)
    configure_logging("worker", settings.log_level, settings.log_format)
    # Imported here, so that --help does not wait for it.
    from tokenspool.commands.server.up.engine import check_engine

    check_engine(settings)
    if settings.starts_engine or len(settings.served_names) > 1:
        return _supervise(settings)
    from tokenspool.workers.main import run_worker

    return run_worker(settings)


def _supervise(settings: WorkerSettings) -> int:
    """Run the engine, and an attached worker for each name, as children."""
    from tokenspool.commands.server.up.devices import place_engine
    from tokenspool.commands.server.up.workers import WorkerSupervisor, catch_stop_signals

    if settings.starts_engine:
        settings = replace(settings, device=place_engine(settings.device)[0])
    should_stop = catch_stop_signals()
    with WorkerSupervisor([settings]) as supervisor:
        supervisor.wait_until_ready(should_stop)
        supervisor.run_until(should_stop)
    return 0
