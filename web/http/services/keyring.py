"""This process's copy of the API keys, so that checking one needs no call to Redis."""

import hmac
import math
import time
from contextlib import suppress
from socket import SHUT_RDWR, socket
from weakref import WeakKeyDictionary

from tokenspool.tasks.config.settings import ApiSettings
from tokenspool.tasks.keys.lock_mark import LockMark
from tokenspool.tasks.keys.store import SECRET_PREFIX, UNSTORED_KEY, ApiKey, Keys, KeySet, digest_of
from tokenspool.tasks.redis.client import RedisClient


class Keyring:
    def __init__(self, redis: RedisClient, settings: ApiSettings):
        self._keys = Keys(redis)
        self._copy: KeySet | None = None
        # The key of --api-key owns what was submitted before there was any key.
        given = [digest_of(settings.api_key)] if settings.api_key else []
        self._given = dict.fromkeys(given, UNSTORED_KEY)
        self._by_digest = dict(self._given)
        self._by_id: dict[str, ApiKey] = {}
        self._next_expiry = math.inf
        self.mark = LockMark(settings)
        self._is_locked = bool(given) or not settings.may_go_without_key or self.mark.is_set
        self.is_for_all_users = settings.allow_no_key
        # Each connection, and the key of its latest request.
        self._clients: WeakKeyDictionary[socket, str] = WeakKeyDictionary()

    def refresh(self) -> KeySet:
        if self._next_expiry <= time.time():  # This is checked first, since it needs no Redis.
            self._close_ended()
        known = self._copy
        if (copy := self._keys.read(known)) is not known:
            self._copy = copy
            # Clients and --api-key read the same variable, so a server may be started with a
            # stored key by accident. That key keeps its limits, and can still be revoked.
            self._by_digest = self._given | {each.digest: each for each in copy.keys}
            self._by_id = {each.id: each for each in copy.keys}
            # Never undone: a Redis that comes back empty must not open the API.
            self._is_locked |= bool(copy.keys)
            self._close_ended()
        if copy.keys:
            self.mark.set()
        return copy

    def _close_ended(self) -> None:
        active = [each for each in self._by_id.values() if each.status == "active"]
        self._next_expiry = min((k.expires_at or math.inf for k in active), default=math.inf)
        for client, owner in list(self._clients.items()):
            if self._by_id.get(owner, UNSTORED_KEY).status != "active":
                with suppress(OSError):
                    client.shutdown(SHUT_RDWR)

    def note_client(self, client: socket, owner: str) -> None:
        """Have a connection closed, even in mid-answer, if this key is revoked or expires."""
        self._clients[client] = owner

    @property
    def is_locked(self) -> bool:
        """Whether a request needs a key."""
        if not self._is_locked and not self._copy:
            self.refresh()
        return self._is_locked

    @property
    def has_unstored_key(self) -> bool:
        """Whether --api-key is an admin key that no change to the stored keys can end."""
        stored = {each.digest for each in (self._copy or self.refresh()).keys}
        return bool(self._given.keys() - stored)

    def find(self, secret: str) -> ApiKey | None:
        """Return the key with this secret, unless it has expired or is revoked."""
        digest = digest_of(secret)
        if secret.startswith(SECRET_PREFIX) and not (self._copy and digest in self._by_digest):
            self.refresh()  # It may have been created just now.
        found = self._by_digest.get(digest)
        return found if found and found.status == "active" else None

    def key_of(self, owner: str) -> ApiKey:
        """Return the key that owns a job or a batch, as it is now."""
        if owner and owner not in self._by_id:
            self.refresh()  # It may be new, and have made a batch in another process.
        return self._by_id.get(owner, UNSTORED_KEY)

    def name_of(self, owner: str) -> str | None:
        """Return the name of the key that owns a job, or None if no stored key does."""
        return self._by_id.get(owner, UNSTORED_KEY).name or None

    def sign(self, use: str, job_id: str, owner: str) -> str:
        """Make a token for one use of one job. It names its owner, so it ends with that key."""
        secret = (self._copy or self.refresh()).signing_secret
        signature = hmac.digest(secret.encode(), f"{use} {job_id} {owner}".encode(), "sha256")
        return signature[:16].hex() + owner.removeprefix("key_")

    def owner_of(self, token: str, use: str, job_id: str) -> str | None:
        """Return the token's owner, or None unless it is good for this use of this job."""
        owner = token[32:] and f"key_{token[32:]}"
        is_ours = hmac.compare_digest(token.encode(), self.sign(use, job_id, owner).encode())
        return owner if is_ours and self.key_of(owner).status == "active" else None
