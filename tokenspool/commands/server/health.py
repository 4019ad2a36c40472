"""`tokenspool health`."""

import argparse
import contextlib
import json
import socket
import sys
import urllib.error
import urllib.request
from http.client import HTTPException

from tokenspool.commands.server.up.settings import JoinSettings
from tokenspool.errors import StartError, escape_controls, first_line
from tokenspool.options import add_options
from tokenspool.tasks.config.settings import ProcessSettings
from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.sharing.address import JoinAddress

# Docker knows 0 and 1 only.
UNHEALTHY = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, ProcessSettings, JoinSettings, without=("log_level", "log_format"))
    parser.add_argument("--api", metavar="URL", help="check this API instead of a worker")
    parser.epilog = (
        "It exits with 0 when a worker of this host or container is serving, or would be loaded\n"
        "for a job, and else with 1.\n\n"
        "examples:\n"
        "  tokenspool health --redis-url redis://localhost\n"
        "  tokenspool health --api http://127.0.0.1:8000"
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        url = JoinAddress.parse(arguments.join).url if arguments.join else arguments.redis_url
        print(_check_api(arguments.api) if arguments.api else _check_worker(url))
    except (StartError, RedisAwayError) as error:
        print(f"tokenspool: {error}", file=sys.stderr)
        return UNHEALTHY
    return 0


def _check_api(url: str) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(f"{url.rstrip('/')}/health", timeout=5).close()
    except (OSError, ValueError, HTTPException) as error:
        raise StartError(f"the API at {url} is not healthy: {first_line(error)}") from error
    # It still serves results, and a restart would mend nothing, so this is only a note.
    with contextlib.suppress(OSError, ValueError, LookupError, HTTPException):
        try:
            direct.open(f"{url.rstrip('/')}/ready", timeout=3).close()
        except urllib.error.HTTPError as refusal:
            with refusal:
                reason = escape_controls(json.load(refusal)["error"]["message"])
            return f"The API at {url} answers, but is not ready: {reason}"
    return f"The API at {url} answers"


def _check_worker(redis_url: str) -> str:
    """Find this host's live worker. One beats only while it reaches Redis and is not hung."""
    if not redis_url:
        raise StartError("health needs --redis-url to check a worker, or --api to check an API")
    import psutil

    from tokenspool.tasks.models.registry import Registry
    from tokenspool.tasks.models.supervision import Supervision
    from tokenspool.tasks.monitoring.readiness import read_readiness
    from tokenspool.tasks.redis.address import RedisAddress
    from tokenspool.tasks.redis.client import RedisClient

    host, redis = socket.gethostname(), RedisClient.to(RedisAddress.parse(redis_url))
    readiness = read_readiness(redis)
    # The worker is well, and makes room by ending jobs.
    note = f". {readiness.no_room.reason}, so new jobs are refused" if readiness.no_room else ""
    for worker in Registry(redis).workers():
        if (
            worker.is_live
            and worker.report["host"] == host
            and psutil.pid_exists(worker.report["pid"])
        ):
            return f"Worker {worker.id} serves {worker.report['model']}{note}"
    if not redis.is_joined and (models := Supervision(redis).idle_models_here()):
        return f"A supervisor loads {', '.join(models)} on demand{note}"
    if troubled := [each for each in readiness.troubled if each.host == host]:
        model, _, pid, cause, detail = troubled[-1]
        raise StartError(f"the worker of {model} (pid {pid}) is not ready, since {cause}: {detail}")
    raise StartError(f"no worker on {host} is serving; it may still be loading its model")
