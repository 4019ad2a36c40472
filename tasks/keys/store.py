"""API keys as they are stored: a digest of each, its limits and its usage."""

import hashlib
import json
import secrets
import time
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from tokenspool.tasks.jobs.spec import Priority
from tokenspool.tasks.redis.client import RedisClient, key
from tokenspool.tasks.redis.records import compact, load_record

SECRET_PREFIX = "tsp_"
# How often an API process looks for a change.
REFRESH_EVERY = 0.25
USAGE = ("jobs", "prompt_tokens", "completion_tokens")


def digest_of(secret: str) -> str:
    """Hash a key. It is 192 random bits, so a fast hash hides it as well as a slow one."""
    return hashlib.sha256(secret.encode()).hexdigest()


@dataclass(frozen=True)
class ApiKey:
    id: str  # the owner of its jobs
    name: str
    digest: str
    admin: bool
    max_jobs: int | None
    highest_priority: Priority
    created_at: float
    revoked_at: float | None = None
    max_storage: int | None = None  # bytes

    @classmethod
    def loads(cls, stored: str) -> Self:
        return load_record(cls, json.loads(stored))


class KeySet(NamedTuple):
    version: str
    signing_secret: str
    keys: list[ApiKey]  # oldest first, the revoked ones too


class Keys:
    def __init__(self, redis: RedisClient):
        self._redis = redis

    def create(
        self,
        name: str,
        *,
        admin: bool = False,
        max_jobs: int | None = None,
        highest_priority: Priority = "high",
        max_storage: int | None = None,
    ) -> tuple[str, ApiKey] | None:
        """Make a key and return it with its unstored secret, or None if the name is in use."""
        secret, key_id = SECRET_PREFIX + secrets.token_hex(24), f"key_{secrets.token_hex(8)}"
        new = ApiKey(
            key_id,
            name,
            digest_of(secret),
            admin,
            max_jobs,
            highest_priority,
            _now(),
            None,
            max_storage,
        )
        return (secret, new) if self._store("keys/add", new) else None

    def revoke(self, which: ApiKey) -> ApiKey:
        revoked = replace(which, revoked_at=which.revoked_at or _now())
        self._store("keys/revoke", revoked)
        return revoked

    def read(self, known: KeySet | None = None) -> KeySet:
        """Read every key. Little is sent when nothing has changed since `known` was read."""
        while (changed := self._redis.run("keys/read", known.version if known else "")) == []:
            self._redis.prepare()  # Redis has lost its data.
        if known and not changed:
            return known
        version, secret, stored = changed
        return KeySet(
            version, secret, sorted(map(ApiKey.loads, stored), key=lambda k: k.created_at)
        )

    def usage(self, which: ApiKey) -> dict[str, int]:
        """Count the jobs and tokens of a key's jobs that have ended."""
        with self._redis.commands() as client:
            counts: Any = client.hmget(key("usage", which.id), USAGE)
        return {name: int(count or 0) for name, count in zip(USAGE, counts, strict=True)}

    def stored_bytes(self, which: ApiKey) -> int | None:
        """Count what a key's files and jobs take. Only a key with a quota is counted."""
        return None if which.max_storage is None else int(self._redis.run("keys/used", which.id))

    def _store(self, verb: str, which: ApiKey) -> Any:
        quota = (which.id, "" if which.max_storage is None else which.max_storage)
        return self._redis.run(verb, which.digest, which.name, compact(vars(which)), *quota)


def _now() -> float:
    return round(time.time(), 3)
