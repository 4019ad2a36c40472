"""Refusing to serve from a Redis that would lose jobs."""

import logging
from contextlib import suppress

from redis import ResponseError

from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import ServingSettings
from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.redis.client import RedisClient, connect

log = logging.getLogger(__name__)


def connect_to_serve(settings: ServingSettings) -> RedisClient:
    """Connect a process that accepts or runs jobs."""
    redis = connect(settings.redis_url, lease=settings.lease)
    if settings.allow_data_loss:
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
