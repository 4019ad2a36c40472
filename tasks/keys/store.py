"""API keys as they are stored: a digest of each, its limits and its totals."""

import hashlib
import json
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

from typing_extensions import TypedDict

from tokenspool.tasks.jobs.spec import Priority
from tokenspool.tasks.keys.budget import BudgetJson, read_budget
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.redis.client import RedisClient, key
from tokenspool.tasks.redis.records import compact, load_record

SECRET_PREFIX = "tsp_"
# How often an API process looks for a change.
REFRESH_EVERY = 0.25
USAGE = ("jobs", "prompt_tokens", "completion_tokens")
MAX_NAME_CHARACTERS = 100
MAX_JOBS = 10**8
MAX_TOKENS_PER_DAY = 10**13
MAX_MODELS = 100

KeyStatus = Literal["active", "expired", "revoked"]


class KeyConflictError(Exception):
    """The keys as they stand rule a change out. The message is fit for a user."""

    def __init__(self, code: str, message: str):
        super().__init__(message)
        self.code = code


class KeyTotalsJson(TypedDict):
    jobs: int
    prompt_tokens: int
    completion_tokens: int


class ApiKeyJson(TypedDict):
    id: str | None
    name: str | None
    status: KeyStatus
    admin: bool
    created_at: float | None
    expires_at: float | None
    revoked_at: float | None
    max_jobs: int | None
    max_storage: int | None
    highest_priority: Priority
    tokens_per_day: int | None
    models: list[str] | None
    usage: KeyTotalsJson
    stored_bytes: int | None
    today: BudgetJson


def digest_of(secret: str) -> str:
    """Hash a key. It is 192 random bits, so a fast hash hides it as well as a slow one."""
    return hashlib.sha256(secret.encode()).hexdigest()


def check_name(text: str) -> str:
    if not (text.strip() and text.isprintable() and len(text) <= MAX_NAME_CHARACTERS):
        raise ValueError(f"a name is 1 to {MAX_NAME_CHARACTERS} printable characters")
    return text


@dataclass(frozen=True)
class ApiKey:
    """None is no limit."""

    id: str  # the owner of its jobs
    name: str
    digest: str
    created_at: float
    admin: bool = False
    max_jobs: int | None = None
    highest_priority: Priority = "high"
    revoked_at: float | None = None
    max_storage: int | None = None  # bytes
    tokens_per_day: int | None = None
    models: tuple[str, ...] | None = None
    expires_at: float | None = None

    def __post_init__(self) -> None:
        if self.models is not None:
            object.__setattr__(self, "models", tuple(self.models))

    @classmethod
    def loads(cls, stored: str) -> Self:
        return load_record(cls, json.loads(stored))

    @property
    def status(self) -> KeyStatus:
        if self.revoked_at:
            return "revoked"
        return "expired" if self.expires_at and self.expires_at <= time.time() else "active"


# It stands for --api-key, and for everyone while there are no keys. Their jobs' owner is "".
UNSTORED_KEY = ApiKey("", "", "", 0, admin=True)


class KeySet(NamedTuple):
    version: str
    signing_secret: str
    keys: list[ApiKey]  # oldest first, the revoked ones too

    def named(self, id_or_name: str) -> list[ApiKey]:
        """Find the key with this id, or all that have had this name. The one in use is last."""
        found = [each for each in self.keys if each.id == id_or_name]
        found = found or [each for each in self.keys if each.name == id_or_name]
        return sorted(found, key=lambda each: not each.revoked_at)


class Keys:
    def __init__(
        self, redis: RedisClient, check: Callable[[list[ApiKey]], None] = lambda keys: None
    ):
        """`check` is shown the keys as a change would leave them, and may raise to prevent it."""
        self._redis, self._check = redis, check

    def create(self, name: str, **limits: Any) -> tuple[str, ApiKey]:
        """Make a key, and return it with its secret, which is not stored."""
        secret, key_id = SECRET_PREFIX + secrets.token_hex(24), f"key_{secrets.token_hex(8)}"
        new = ApiKey(key_id, name, digest_of(secret), _now(), **limits)
        return secret, self._write(new, lambda same: same)

    def update(self, which: ApiKey, **changes: Any) -> ApiKey:
        def change(stored: ApiKey) -> ApiKey:
            if stored.revoked_at:
                message = f"{stored.id} is revoked, which is for good. Create another key."
                raise KeyConflictError("key_revoked", message)
            return replace(stored, **changes)

        return self._write(which, change)

    def revoke(self, which: ApiKey) -> ApiKey:
        return self._write(which, lambda old: replace(old, revoked_at=old.revoked_at or _now()))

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

    def usage(self, which: ApiKey) -> KeyTotalsJson:
        """Count the jobs and tokens of a key's jobs that have ended."""
        counts = self._redis.call("HMGET", key("usage", which.id), *USAGE)
        jobs, prompt, completion = (int(count or 0) for count in counts)
        return {"jobs": jobs, "prompt_tokens": prompt, "completion_tokens": completion}

    def stored_bytes(self, which: ApiKey) -> int | None:
        """Count what a key's files and jobs take. Only a key with a quota is counted."""
        return None if which.max_storage is None else int(self._redis.run("keys/used", which.id))

    def describe(self, which: ApiKey) -> ApiKeyJson:
        """Show a key as `/v1/keys` and `tokenspool keys` do."""
        return {
            "id": which.id or None,
            "name": which.name or None,
            "status": which.status,
            "admin": which.admin,
            "created_at": which.created_at or None,
            "expires_at": which.expires_at,
            "revoked_at": which.revoked_at,
            "max_jobs": which.max_jobs,
            "max_storage": which.max_storage,
            "highest_priority": which.highest_priority,
            "tokens_per_day": which.tokens_per_day,
            "models": None if which.models is None else list(which.models),
            "usage": self.usage(which),
            "stored_bytes": self.stored_bytes(which),
            "today": read_budget(self._redis, which.id).describe(),
        }

    def notice(self, old: ApiKey | None, new: ApiKey) -> str | None:
        """Say what may surprise whoever made or changed a key."""
        said = []
        if old and old.max_storage is None and new.max_storage is not None:
            said.append("The quota counts what the key stores from now on, not what it has now.")
        if old and old.tokens_per_day is None and new.tokens_per_day is not None:
            said.append("The budget counts all of today, but stops no job accepted before it.")
        if new.models and new.models != (old and old.models):
            catalog = Registry(self._redis).catalog()
            if absent := [name for name in new.models if not catalog.meant_by(name)]:
                said.append(f"No model here has these names now: {', '.join(absent)}.")
        return " ".join(said) or None

    def _write(self, which: ApiKey, change: Callable[[ApiKey], ApiKey]) -> ApiKey:
        """Change a key as it is stored now, and start again if another change comes between."""
        while True:
            known = self.read()
            others = {each.id: each for each in known.keys}
            new = change(others.pop(which.id, which))
            in_use = (each.name for each in others.values() if not each.revoked_at)
            if not new.revoked_at and new.name in in_use:
                message = f"A key is named {new.name!r}; revoke it, or choose another name."
                raise KeyConflictError("name_in_use", message)
            self._check([*others.values(), new])
            limits = ("" if n is None else n for n in (new.max_storage, new.tokens_per_day))
            record = (new.digest, compact(vars(new)), new.id, *limits)
            if self._redis.run("keys/write", known.version, *record):
                return new


def _now() -> float:
    return round(time.time(), 3)
