"""This process's copy of the API keys, so that checking one needs no call to Redis."""

import hmac
from contextlib import suppress
from socket import SHUT_RDWR, socket
from weakref import WeakKeyDictionary

from tokenspool.tasks.config.settings import ApiSettings
from tokenspool.tasks.keys.lock_mark import LockMark
from tokenspool.tasks.keys.store import SECRET_PREFIX, ApiKey, Keys, KeySet, digest_of
from tokenspool.tasks.redis.client import RedisClient


class Keyring:
    def __init__(self, redis: RedisClient, settings: ApiSettings):
        self._keys = Keys(redis)
        self._copy: KeySet | None = None
        # The key of --api-key owns what was submitted before there was any key.
        given = [digest_of(settings.api_key)] if settings.api_key else []
        self._given = [ApiKey("", "--api-key", each, True, None, "high", 0) for each in given]
        self._in_use = {each.digest: each for each in self._given}
        self._revoked: set[str] = set()
        self._mark = LockMark(settings)
        self._is_locked = bool(given) or not settings.may_go_without_key or self._mark.is_set
        self.is_for_all_users = settings.allow_no_key
        # Each connection, and the key of its latest request.
        self._clients: WeakKeyDictionary[socket, str] = WeakKeyDictionary()

    def refresh(self) -> KeySet:
        known = self._copy
        if (copy := self._keys.read(known)) is not known:
            self._copy = copy
            self._in_use = {k.digest: k for k in copy.keys + self._given if not k.revoked_at}
            self._revoked = {each.id for each in copy.keys if each.revoked_at}
            # Never undone: a Redis that comes back empty must not open the API.
            self._is_locked |= bool(copy.keys)
            for client in [each for each, owner in self._clients.items() if owner in self._revoked]:
                with suppress(OSError):
                    client.shutdown(SHUT_RDWR)
        if copy.keys:
            self._mark.set()
        return copy

    def note_client(self, client: socket, owner: str) -> None:
        """Have a connection closed, in the middle of any answer, if this key is revoked."""
        self._clients[client] = owner

    @property
    def is_locked(self) -> bool:
        """Whether a request needs a key."""
        if not self._is_locked and not self._copy:
            self.refresh()
        return self._is_locked

    def find(self, secret: str) -> ApiKey | None:
        digest = digest_of(secret)
        if digest not in self._in_use and secret.startswith(SECRET_PREFIX):
            self.refresh()  # It may have been created just now.
        return self._in_use.get(digest)

    def name_of(self, owner: str) -> str | None:
        """Return the name of the key that owns a job, or None if no stored key does."""
        keys = self._copy.keys if owner and self._copy else ()
        return next((each.name for each in keys if each.id == owner), None)

    def sign(self, use: str, job_id: str, owner: str) -> str:
        """Make a token for one use of one job. It names its owner, so it ends with that key."""
        secret = (self._copy or self.refresh()).signing_secret
        signature = hmac.digest(secret.encode(), f"{use} {job_id} {owner}".encode(), "sha256")
        return signature[:16].hex() + owner.removeprefix("key_")

    def owner_of(self, token: str, use: str, job_id: str) -> str | None:
        """Return the token's owner, or None unless it is good for this use of this job."""
        owner = token[32:] and f"key_{token[32:]}"
        is_ours = hmac.compare_digest(token.encode(), self.sign(use, job_id, owner).encode())
        return owner if is_ours and owner not in self._revoked else None
