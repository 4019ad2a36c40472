"""Settling, before the API starts, whether its requests need a key."""

import logging
import os
import secrets
from dataclasses import replace
from pathlib import Path

from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import ApiSettings
from tokenspool.tasks.keys.lock_mark import LockMark
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.redis.client import RedisClient

log = logging.getLogger(__name__)


def with_kept_key(settings: ApiSettings) -> ApiSettings:
    """Take the admin key from --api-key-file, where one is made if there is none."""
    if settings.api_key or settings.allow_no_key or not settings.api_key_file:
        return settings
    file = Path(settings.api_key_file).expanduser()
    try:
        if file.exists() and (kept := file.read_text().strip()):
            log.info("Requests need the API key that is in %s", file)
            return replace(settings, api_key=kept)
        made = secrets.token_hex(24)
        with open(file, "w", opener=lambda path, how: os.open(path, how, 0o640)) as out:
            print(made, file=out, flush=True)
            os.fsync(out.fileno())
    except OSError as error:
        raise StartError(f"cannot keep the API key in {file}: {error.strerror}") from error
    print(f"\nYour API key, which is kept in {file}:\n\n  {made}\n", flush=True)
    return replace(settings, api_key=made)


def check_keys(settings: ApiSettings, redis: RedisClient) -> bool:
    """Refuse to serve the network without a key, and return whether requests need one."""
    mark = LockMark(settings)
    if has_stored := bool(Keys(redis).read().keys):
        try:
            mark.set()
        except OSError as error:
            raise StartError(
                f"cannot write {mark.path} ({error.strerror}); set --locked-file, or --api-key"
            ) from error
    if has_stored or settings.api_key:
        return True
    if mark.is_set:
        log.warning(
            "Redis has lost its API keys, and every request is refused. Run `tokenspool keys create"
            " NAME`; or, to serve without keys, delete %s and start again.",
            mark.path,
        )
    elif not settings.may_go_without_key:
        raise StartError(
            f"with no API key, anyone who reaches {settings.host} could use the model and read"
            " every job; set --api-key, run `tokenspool keys create NAME`, or pass --allow-no-key"
        )
    return mark.is_set
