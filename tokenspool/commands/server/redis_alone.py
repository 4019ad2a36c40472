"""`tokenspool redis`."""

import argparse
import logging
import time
from pathlib import Path

from tokenspool.commands.server.processes import catch_stop_signals
from tokenspool.commands.server.up.settings import UpSettings
from tokenspool.options import add_options, from_arguments
from tokenspool.tasks.config.logs import configure_logging
from tokenspool.tasks.config.settings import ProcessSettings

log = logging.getLogger(__name__)

POLL_INTERVAL = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="where it keeps its files and its socket")
    others = ("redis_url", "data_dir", "devices", "config")
    add_options(parser, ProcessSettings, UpSettings, without=others)
    parser.epilog = (
        "It has no port. The folder's owner and group can use it, through redis.sock there.\n\n"
        "example:\n  tokenspool redis /var/lib/tokenspool --redis-memory 4GB"
    )


def run(arguments: argparse.Namespace) -> int:
    configure_logging("redis", arguments.log_level, arguments.log_format)
    # Imported here, so that --help does not wait for it.
    from tokenspool.commands.server.up.storage import own_redis

    should_stop = catch_stop_signals()
    memory = from_arguments(UpSettings, arguments).redis_memory
    with own_redis(arguments.folder.absolute(), memory, umask=0o007) as redis:
        log.info("Redis is at %s", redis.url)
        while not should_stop():
            redis.keep_running()
            time.sleep(POLL_INTERVAL)
    return 0
