"""`tokenspool gateway`."""

import argparse
import socket

from tokenspool.commands.server.processes import catch_stop_signals
from tokenspool.commands.server.sharing import invitation, open_share
from tokenspool.commands.server.up.settings import ShareSettings, UpSettings
from tokenspool.errors import StartError
from tokenspool.options import add_options, from_arguments
from tokenspool.tasks.config.logs import configure_logging
from tokenspool.tasks.config.settings import ProcessSettings
from tokenspool.tasks.sharing.machines import Machines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    others = ("devices", "config", "redis_memory")
    add_options(parser, ShareSettings, ProcessSettings, UpSettings, without=others)
    # `up` listens itself, so that connections wait while it restarts the gateway.
    parser.add_argument("--listen-fd", type=int, help=argparse.SUPPRESS)
    parser.epilog = (
        "It keeps its certificate and the machines' credentials in --data-dir.\n\n"
        "example:\n  tokenspool gateway --share 192.168.1.5:7000 --redis-url redis://localhost"
    )


def run(arguments: argparse.Namespace) -> int:
    if not (arguments.share and arguments.redis_url):
        raise StartError("gateway needs --share and --redis-url; `tokenspool up --share` runs one")
    # Imported here, so that --help does not wait for it.
    from tokenspool.tasks.open_files import allow_files
    from tokenspool.tasks.redis.address import RedisAddress
    from tokenspool.tasks.sharing.gateway import MAX_CONNECTIONS, Gateway
    from tokenspool.tasks.start import connect

    configure_logging("gateway", arguments.log_level, arguments.log_format)
    should_stop = catch_stop_signals()
    machines = Machines(from_arguments(UpSettings, arguments).folder)
    if arguments.listen_fd is None:
        connect(arguments.redis_url).pool.disconnect()
        is_new = not machines.is_shared
        listener = open_share(arguments.share, machines)
        print(invitation(machines, is_new), flush=True)
    else:
        listener = socket.socket(fileno=arguments.listen_fd)
    allow_files(3 * MAX_CONNECTIONS)
    with listener:
        Gateway(RedisAddress.parse(arguments.redis_url), machines).serve(listener, should_stop)
    return 0
