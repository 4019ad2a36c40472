"""Where Redis is. One parser serves the store, the relay and Celery."""

from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import parse_qsl, unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import Sentinel, SentinelConnectionPool, SentinelManagedConnection

from tokenspool.errors import StartError
from tokenspool.tasks.sharing.address import SCHEME, JoinAddress
from tokenspool.tasks.sharing.connection import JoinedConnection

FORMS = (
    "redis://[USER:PASSWORD@]HOST[:PORT][/DB], rediss://..., unix:///PATH[?db=DB] or "
    "sentinel://[USER:PASSWORD@]HOST:PORT,HOST:PORT/MASTER[/DB]"
)
KINDS: dict[str, type] = {
    "redis": redis.Connection,
    "rediss": redis.SSLConnection,
    "unix": redis.UnixDomainSocketConnection,
    "sentinel": SentinelManagedConnection,
    "joined": JoinedConnection,
}
OTHER_SPELLINGS = {
    "valkey": "redis",
    "valkeys": "rediss",
    "redis+socket": "unix",
    "redis+sentinel": "sentinel",
}
PARAMETERS = {
    "redis": set(),
    "rediss": {"ssl_ca_certs", "ssl_cert_reqs", "ssl_certfile", "ssl_keyfile"},
    "unix": set(),
    "sentinel": {"sentinel_username", "sentinel_password"},
}


@dataclass(frozen=True)
class RedisAddress:
    kind: str
    shown: str  # without the password, for messages
    hosts: tuple[tuple[str, int], ...]
    path: str  # the socket's file, or the master's name
    options: dict[str, Any] = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        if url.startswith(SCHEME):
            joined = JoinAddress.parse(url)
            return cls("joined", str(joined.place), (joined.place,), "", {"address": joined})
        try:
            return cls._parse(url)
        except (ValueError, KeyError) as error:
            # The URL may hold a password, so it is not repeated.
            raise StartError(f"--redis-url must have one of these forms: {FORMS}") from error

    @classmethod
    def _parse(cls, url: str) -> Self:
        scheme, rest = url.strip().split("://", 1)
        kind = OTHER_SPELLINGS.get(scheme, scheme)
        rest, _, query = rest.partition("?")
        authority, _, path = rest.partition("/")
        login, _, places = authority.rpartition("@")
        username, _, password = map(unquote, login.partition(":"))
        options: dict[str, Any] = dict(parse_qsl(query))
        if unknown := options.keys() - PARAMETERS[kind] - {"db", "password"}:
            raise StartError(f"--redis-url has a parameter that is not known: {unknown.pop()}")
        if given := options.get("ssl_cert_reqs"):
            # Celery spells them CERT_REQUIRED and so on.
            options["ssl_cert_reqs"] = given.lower().removeprefix("cert_")
            if options["ssl_cert_reqs"] not in ("required", "optional", "none"):
                raise StartError("--redis-url's ssl_cert_reqs must be required, optional or none")
        shown, database, hosts = f"{kind}://{places}/{path}".rstrip("/"), "", []
        if kind == "unix":
            path = unquote(f"{places}/{path}")
        else:
            usual = 26379 if kind == "sentinel" else 6379
            parts = [urlsplit(f"//{place}") for place in places.split(",")]
            hosts = [(part.hostname or "localhost", part.port or usual) for part in parts]
            path, _, database = path.partition("/") if kind == "sentinel" else ("", "", path)
            if (kind == "sentinel" and not path) or (kind != "sentinel" and hosts[1:]):
                raise ValueError(kind)
        options["db"] = int(database or options.get("db", 0))
        options["username"] = username or None
        options["password"] = password or options.get("password")
        return cls(kind, shown, tuple(hosts), path, options)

    @property
    def tls(self) -> dict[str, str]:
        """Return the options for TLS. Unless it is told to, Celery checks no certificate."""
        given = {name: value for name, value in self.options.items() if name.startswith("ssl_")}
        return {"ssl_cert_reqs": "required"} | given if self.kind == "rediss" else {}

    def pool(self, **overrides: Any) -> redis.ConnectionPool:
        """Make a pool of connections that fail fast and never repeat a command."""
        prompt = {
            "protocol": 2,
            "socket_timeout": 2,
            "socket_connect_timeout": 1,
            "retry": Retry(NoBackoff(), 0),
        }
        options = {"connection_class": KINDS[self.kind], **prompt, **self.options, **overrides}
        if self.kind == "unix":
            return redis.ConnectionPool(path=self.path, **options)
        if self.kind == "sentinel":
            login = {
                part: options.pop(f"sentinel_{part}", None) for part in ("username", "password")
            }
            watchers = Sentinel(self.hosts, sentinel_kwargs={**prompt, **login})
            return SentinelConnectionPool(self.path, watchers, **options)
        host, port = self.hosts[0]
        return redis.ConnectionPool(host=host, port=port, socket_keepalive=True, **options)
