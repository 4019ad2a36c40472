"""Reaching the Redis that a command's options mean: a given one, or that of a data folder."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tokenspool.commands.server.up.settings import UpSettings
from tokenspool.commands.server.up.storage import own_redis, running_redis
from tokenspool.errors import StartError
from tokenspool.options import add_options, from_arguments
from tokenspool.tasks.config.settings import ProcessSettings
from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.redis.client import RedisClient
from tokenspool.tasks.start import connect


def add_store_options(parser: argparse.ArgumentParser) -> None:
    others = ("log_level", "log_format", "devices", "config", "redis_memory")
    add_options(parser, ProcessSettings, UpSettings, without=others)


@contextmanager
def open_store(arguments: argparse.Namespace, may_create: bool = False) -> Iterator[RedisClient]:
    """Connect to it. If `up` is not running in the folder, run its Redis meanwhile."""
    up = from_arguments(UpSettings, arguments)
    try:
        if url := arguments.redis_url or running_redis(up.redis_folder):
            yield connect(url)
        elif may_create or up.folder.is_dir():
            print(
                f"`tokenspool up` is not running; using its data in {up.folder}.", file=sys.stderr
            )
            with own_redis(up.redis_folder) as redis:
                yield connect(redis.url)
        else:
            raise not_running(up.folder)
    except RedisAwayError as error:
        raise StartError(str(error)) from error


def not_running(folder: object) -> StartError:
    return StartError(f"no `tokenspool up` runs in {folder}; set --data-dir or --redis-url")
