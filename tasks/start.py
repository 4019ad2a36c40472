"""Connecting a process that is starting, to a store that it can use."""

import logging
import time
from contextlib import suppress

from redis import BusyLoadingError, ResponseError

from tokenspool.errors import StartError, first_line
from tokenspool.tasks.config.settings import ServingSettings
from tokenspool.tasks.conversions.convert import convert_store
from tokenspool.tasks.errors import RedisAwayError, RedisDeniedError, RedisFullError
from tokenspool.tasks.redis.address import RedisAddress
from tokenspool.tasks.redis.client import DEFAULT_LEASE, RedisClient

log = logging.getLogger(__name__)


def connect(url: str, patience: float = 2.0, lease: float = DEFAULT_LEASE) -> RedisClient:
    """Connect, wait while Redis loads its data, and convert a store of an older format."""
    redis = RedisClient.to(RedisAddress.parse(url), lease)
    give_up_at = time.monotonic() + patience
    while True:
        try:
            if redis.is_joined:  # The first machine has done the rest.
                redis.call("PING")
                return redis
            redis.check_server()
            convert_store(redis)
            redis.check_acl()
            redis.prepare()
            redis.drop_other_libraries()
        except ResponseError as error:
            raise StartError(f"Redis at {redis.shown} refuses: {first_line(error)}") from error
        except RedisFullError as error:
            raise StartError(
                f"Redis at {redis.shown} is beyond its maxmemory; raise that"
            ) from error
        except RedisAwayError as error:
            is_final = isinstance(error, RedisDeniedError) or time.monotonic() > give_up_at
            if is_final and not isinstance(error.__cause__, BusyLoadingError):
                raise StartError(str(error)) from error
            time.sleep(0.1)
        else:
            return redis


def connect_to_serve(settings: ServingSettings) -> RedisClient:
    """Connect a process that accepts or runs jobs."""
    redis = connect(settings.redis_url, lease=settings.lease)
    if settings.allow_data_loss or redis.is_joined:
        return redis
    try:
        _refuse_loss(redis)
    except RedisAwayError as error:
        raise StartError(str(error)) from error
    return redis


def _refuse_loss(redis: RedisClient) -> None:
    info, faults = redis.info(), []
    if not info:
        faults.append("hides from INFO whether it keeps jobs (give the user +info)")
    if info.get("aof_enabled") == 0:
        faults.append("loses jobs when it restarts (set appendonly yes and appendfsync always)")
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        faults.append(f"evicts jobs by {policy} (set maxmemory-policy noeviction)")
    if faults:
        raise StartError(
            f"Redis at {redis.shown} {', and '.join(faults)}; change that, or pass"
            " --allow-data-loss"
        )
    # Managed services and most ACLs do not tell.
    with suppress(ResponseError):
        if "CONFIG" not in redis.check_acl():
            _, syncs = redis.call("CONFIG", "GET", "appendfsync") or ("", "always")
            if syncs != "always":
                log.warning(
                    "Redis answers before a write is on disk, so a power cut can lose accepted"
                    " jobs; set appendfsync always"
                )
