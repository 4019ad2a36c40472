"""A process's Redis client: it runs the Lua functions, and has one error for every outage."""

import secrets
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import hiredis
import redis
from redis.exceptions import (
    NoPermissionError,
    OutOfMemoryError,
    ReadOnlyError,
    ResponseError,
)

from tokenspool.errors import StartError, first_line
from tokenspool.tasks.errors import DiskFullError, RedisAwayError, RedisDeniedError, RedisFullError
from tokenspool.tasks.pacing import pace
from tokenspool.tasks.redis.address import RedisAddress
from tokenspool.tasks.redis.library import PREFIX, Library, build_library
from tokenspool.tasks.sharing.connection import JoinedConnection

Command = tuple[str | int | bytes, ...]

DEFAULT_LEASE = 5.0
MAX_CONNECTIONS = 32
BYTES_PER_SEND = 2**16
# What sockets and proxies may hold on the way to Redis, and the slowest link that must drain it.
MAX_BUFFERED_BYTES = 2**23
MIN_BYTES_PER_SECOND = 2**18
FULL_DISK_BYTES = 2**21
# Answers by which a server says that it cannot serve now, though the call was sound.
NOT_NOW = (
    "BUSY",
    "LOADING",
    "MASTERDOWN",
    "NOREPLICAS",
    "READONLY",
    "Link with MASTER",
)
# How Redis 7.0, and later ones, word it when a script makes a call that the ACL denies.
DENIED_IN_SCRIPT = ("The user executing the script", "ACL failure in script")
ACL = (
    f"~{PREFIX}* &{PREFIX}* +@read +@write +@scripting +@pubsub +@connection +@transaction"
    " -@dangerous +info +time"
)


def key(*parts: str) -> str:
    return PREFIX + ":".join(parts)


def is_full(folder: str | Path) -> bool:
    return shutil.disk_usage(folder).free < FULL_DISK_BYTES


class RedisClient:
    def __init__(
        self, pool: redis.ConnectionPool, shown: str = "memory", lease: float = DEFAULT_LEASE
    ):
        """Make a client whose functions grant leases of `lease` seconds."""
        self.lease, self._lease_ms = lease, round(lease * 1000)
        self.pool = pool
        self.shown = shown
        self._client = redis.Redis(connection_pool=pool)
        self._gate = threading.Semaphore(MAX_CONNECTIONS)
        self._failed_at = 0.0
        self._failures: dict[str, tuple[float, str]] = {}
        # Through a gateway, which allows only what tasks/sharing/rights.py lists.
        self.is_joined = pool.connection_class is JoinedConnection
        self.disk = ""  # a folder on Redis's disk, where this process can see that

    @classmethod
    def to(cls, address: RedisAddress, lease: float = DEFAULT_LEASE) -> "RedisClient":
        return cls(address.pool(decode_responses=True), address.shown, lease)

    @cached_property
    def library(self) -> Library:
        return build_library()

    def run(self, verb: str, *arguments: str | int | bytes) -> Any:
        try:
            answer = self._run(verb, arguments)
        except RedisAwayError as error:
            self._failures[verb] = time.monotonic(), str(error)
            raise
        self._failures.pop(verb, None)
        return answer

    def recent_failure(self, verb: str, seconds: float) -> str | None:
        """Return the error of a function's last run, if that failed within `seconds`."""
        failed_at, error = self._failures.get(verb, (0.0, None))
        return error if time.monotonic() - failed_at < seconds else None

    def _run(self, verb: str, arguments: Sequence[str | int | bytes]) -> Any:
        command = ("FCALL", self.library.function(verb), 0, self._lease_ms, *arguments)
        with self._guard():
            # Connecting is a step of its own, so a failure in it is known to have done nothing.
            connection = self.pool.get_connection()
            try:
                return call_with_library(connection, command, self.library)
            except (redis.ConnectionError, redis.TimeoutError) as error:
                refused = isinstance(error, redis.BusyLoadingError)
                raise self._away(error, may_have_run=not refused) from error
            finally:
                self.pool.release(connection)

    def run_durably(self, verb: str, *arguments: str | int | bytes) -> Any:
        """Run a function that accepts work, and raise if its writes did not reach the AOF.

        Redis acknowledges the write that finds its disk full, and refuses only the calls after it.
        """
        answer = self.run(verb, *arguments)
        try:
            with self.commands() as client:
                client.ping()
        except DiskFullError as error:
            error.may_have_run = True
            raise
        except RedisAwayError:
            pass  # The outage came after the write, which Redis made before it answered.
        return answer

    def call(self, *command: str | int | bytes) -> Any:
        """Run a plain command that may be too large to send within one timeout."""
        return self.call_all([command])[0]

    def call_all(self, commands: Sequence[Command]) -> list[Any]:
        """Run plain commands in one round trip, and so with one sync of the disk."""
        with self._guard():
            connection = self.pool.get_connection()
            try:
                return _call(connection, *commands)
            except ResponseError:
                if len(commands) > 1:
                    connection.disconnect()  # The answers to the others are still to come.
                raise
            finally:
                self.pool.release(connection)

    @contextmanager
    def commands(self) -> Iterator[redis.Redis]:
        """Give a client for plain commands, which raise the same errors as functions do."""
        with self._guard():
            yield self._client

    def check_server(self) -> None:
        """Make sure, at start, that this Redis can hold the store."""
        info = self.info()
        version = str(info.get("redis_version", "7"))
        if int(version.split(".")[0]) < 7:
            raise StartError(f"Redis at {self.shown} is version {version}; 7 or later is needed")
        if info.get("cluster_enabled"):
            raise StartError(f"Redis at {self.shown} is a cluster; use one server, or Sentinel")

    def prepare(self) -> None:
        """Set an empty store up."""
        self.run("redis/prepare", secrets.token_hex(32))

    def drop_other_libraries(self) -> None:
        """Delete the functions of other releases. A process that still runs one loads it again."""
        for found in self.call("FUNCTION", "LIST", "LIBRARYNAME", "tokenspool_*"):
            if (name := found[1]) != self.library.name:
                with suppress(ResponseError):
                    self.call("FUNCTION", "DELETE", name)

    def check_acl(self) -> list[str]:
        """Raise unless our user may do all that jobs need. Return what else it is denied."""
        denied: list[str] = self.run("redis/denied")
        if needed := [command for command in denied if command not in ("INFO", "CONFIG")]:
            raise self._denied(", ".join(needed))
        return denied

    def info(self) -> dict[str, Any]:
        """Ask the server about itself. The answer is empty where INFO is not allowed."""
        try:
            with self.commands() as client:
                return dict(client.info())
        except (ResponseError, RedisDeniedError):
            return {}

    @contextmanager
    def _guard(self) -> Iterator[None]:
        pace()  # Redis may answer at once, so a call does not by itself let other greenlets run.
        asked_at = time.monotonic()
        with self._gate:
            # Those who queued behind a call that timed out do not each wait as long again.
            if self._failed_at > asked_at:
                raise RedisAwayError(f"cannot reach Redis at {self.shown}")
            try:
                yield
            except (redis.ConnectionError, redis.TimeoutError, ReadOnlyError) as error:
                raise self._away(error) from error
            except OutOfMemoryError as error:
                raise RedisFullError from error
            except ResponseError as error:
                said = first_line(error)
                if said.startswith("MISCONF"):
                    message = f"Redis at {self.shown} cannot write to its disk: {said}"
                    raise DiskFullError(message) from error
                if isinstance(error, NoPermissionError) or said.startswith(DENIED_IN_SCRIPT):
                    raise self._denied(said) from error
                if said.startswith(NOT_NOW):
                    raise self._away(error) from error
                raise

    def _denied(self, what: str) -> RedisDeniedError:
        if self.is_joined:
            return RedisDeniedError(f"the first machine at {self.shown} refuses: {what}")
        return RedisDeniedError(
            f"the ACL of Redis at {self.shown} denies what jobs need ({what}); give the user {ACL}"
        )

    def _away(self, error: Exception, may_have_run: bool = False) -> RedisAwayError:
        self._failed_at = time.monotonic()
        # A Redis that syncs every write exits when one fails.
        if self.disk and is_full(self.disk):
            message = f"Redis at {self.shown} cannot write to its disk: {self.disk} is full"
            return DiskFullError(message, may_have_run=may_have_run)
        what = "join the first machine" if self.is_joined else "reach Redis"
        message = f"cannot {what} at {self.shown}: {first_line(error)}"
        return RedisAwayError(message, may_have_run=may_have_run)


def call_with_library(connection: Any, command: Command, library: Library) -> Any:
    """Run a command, and load the library if Redis lacks the function that it calls."""
    try:
        try:
            return _call(connection, command)[0]
        except ResponseError as error:
            if "Function not found" not in str(error):
                raise
        _call(connection, ("FUNCTION", "LOAD", "REPLACE", library.code))
        return _call(connection, command)[0]
    except ReadOnlyError:
        connection.disconnect()  # The next connection asks Sentinel who the master is now.
        raise


def _call(connection: Any, *commands: Command) -> list[Any]:
    """Send commands and read their answers. A large one times out only if it stops moving."""
    # hiredis packs in C, where the connection's own method runs Python for each argument.
    packed = b"".join(map(hiredis.pack_command, cast(Any, commands)))
    if (size := len(packed)) <= BYTES_PER_SEND:
        connection.send_packed_command([packed])
        return [connection.read_response() for _ in commands]
    # A socket's timeout is for a whole send, and the last one returns once it is in a buffer.
    connection.send_packed_command(
        memoryview(packed)[start : start + BYTES_PER_SEND]
        for start in range(0, size, BYTES_PER_SEND)
    )
    timeout = (connection.socket_timeout or 0) + min(
        size, MAX_BUFFERED_BYTES
    ) / MIN_BYTES_PER_SECOND
    return [connection.read_response(timeout=timeout) for _ in commands]
