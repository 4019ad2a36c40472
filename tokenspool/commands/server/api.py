"""`tokenspool api`."""

import argparse
import logging
import socket
from dataclasses import replace

from tokenspool.commands.server.processes import die_with_parent, listen, url_of
from tokenspool.errors import StartError
from tokenspool.options import add_options, from_arguments
from tokenspool.tasks.config.logs import configure_logging
from tokenspool.tasks.config.settings import ApiSettings

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, ApiSettings)
    # `up` listens itself, so that connections wait while it restarts the API.
    parser.add_argument("--listen-fd", type=int, help=argparse.SUPPRESS)
    parser.epilog = "example:\n  tokenspool api --redis-url redis://localhost:6379 --port 8000"


def run(arguments: argparse.Namespace) -> int:
    settings = from_arguments(ApiSettings, arguments)
    if not settings.redis_url:
        raise StartError("api needs --redis-url; `tokenspool up` brings its own Redis")
    # Before anything imports ssl or makes a lock.
    from gevent import monkey

    monkey.patch_all()
    from tokenspool.commands.server.keyless import check_keys, with_kept_key
    from tokenspool.tasks.archive.binding import prepare_archive
    from tokenspool.tasks.start import connect_to_serve
    from tokenspool.web.server import Server, allow_open_files

    configure_logging("api", settings.log_level, settings.log_format)
    is_alone = arguments.listen_fd is None
    listener = (
        listen(settings.host, settings.port)
        if is_alone
        else socket.socket(fileno=arguments.listen_fd)
    )
    redis = connect_to_serve(settings)
    if is_alone:
        settings = with_kept_key(settings)
        check_keys(settings, redis)
    url, archive_id = prepare_archive(redis, settings.database_url, settings.forget_archive)
    settings = replace(settings, database_url=url)
    redis.pool.disconnect()
    allow_open_files(settings)
    if is_alone:
        log.info("Listening on %s", url_of(listener))
    Server(settings, archive_id, listener, after_fork=die_with_parent).run()
    return 0
