"""The Redis that we run ourselves: private, and with every write on disk before its answer."""

import contextlib
import fcntl
import logging
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import quote

from tokenspool.commands.server.processes import start_process
from tokenspool.commands.server.up.aof import clean_up, explain_damage
from tokenspool.commands.server.up.child import Child
from tokenspool.commands.server.up.erasure import Eraser
from tokenspool.commands.server.up.redis_program import RECORD, server_for
from tokenspool.errors import StartError
from tokenspool.tasks.redis.client import is_full
from tokenspool.tasks.start import connect
from tokenspool.workers.engine.memory.host import memory_limit

log = logging.getLogger(__name__)

# A socket's path has room for little more than this.
MAX_SOCKET_PATH_BYTES = 100
DURABLE = ("--appendonly", "yes", "--appendfsync", "always", "--maxmemory-policy", "noeviction")
MAX_DEFAULT_MEMORY = 8 * 10**9


@dataclass(frozen=True)
class OwnRedis:
    url: str
    folder: Path
    child: Child[subprocess.Popen[bytes]]
    eraser: Eraser

    def keep_running(self) -> None:
        """Restart it if it has ended, and drop erased text from its file, without waiting."""
        failures = self.child.failures
        self.child.keep_running()
        if self.child.failures != failures and is_full(self.folder):
            log.error("The disk of %s is full. Redis runs again once it has room.", self.folder)
        self.eraser.look()


def default_memory() -> int:
    """Choose Redis's limit. It may need twice that while it rewrites its AOF."""
    return min(memory_limit() // 4, MAX_DEFAULT_MEMORY)


@contextlib.contextmanager
def own_redis(folder: Path, memory: int | None = None, umask: int = 0o077) -> Iterator[OwnRedis]:
    """Run a Redis in `folder`, for a `with`. Those whom `umask` keeps out cannot use it."""
    with contextlib.ExitStack() as stack:
        try:
            lock = stack.enter_context(_locked(folder, umask))
            program = server_for(folder)
            clean_up(folder)
            socket = folder / "redis.sock"
            if len(bytes(socket)) > MAX_SOCKET_PATH_BYTES:
                short = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
                socket = Path(short, socket.name)
            socket.unlink(missing_ok=True)
            (folder / "url").write_text(url := f"unix://{quote(str(socket))}")
            _sync(folder)
        except OSError as error:
            raise StartError(
                f"cannot write to {folder} ({error.strerror}); set --data-dir"
            ) from error
        stack.callback((folder / "url").unlink, missing_ok=True)
        command = [program, *DURABLE, "--save", "", "--maxmemory", str(memory or default_memory())]
        command += ["--port", "0", "--unixsocket", str(socket)]
        command += ["--dir", str(folder), "--logfile", "redis.log"]
        # The server holds the lock too, so that no second one starts while it is still writing.
        child = Child("Redis", partial(start_process, command, pass_fds=[lock], umask=umask))
        stack.callback(child.stop, 60)
        while not socket.exists():
            _check_alive(child, program, folder)
            time.sleep(0.02)
        try:
            redis = connect(url)
        except StartError:
            _check_alive(child, program, folder)
            raise
        stack.callback(redis.pool.disconnect)
        eraser = Eraser(redis, folder)
        stack.callback(eraser.finish)
        yield OwnRedis(url, folder, child, eraser)


def running_redis(folder: Path) -> str | None:
    """Return the URL of the Redis that runs in this folder now."""
    with contextlib.suppress(OSError, StartError):
        url = (folder / "url").read_text()
        connect(url, patience=0).pool.disconnect()
        return url
    return None


def _check_alive(child: Child[subprocess.Popen[bytes]], program: str, folder: Path) -> None:
    if child.has_ended:
        cause = "its disk is full" if is_full(folder) else f"{folder / 'redis.log'} says why"
        raise StartError(explain_damage(program, folder) or f"Redis {child.ending}; {cause}")


def _sync(folder: Path) -> None:
    """Put the folder's place in the tree on disk. Redis does that only for what is in it."""
    for path in (folder / RECORD, folder, *folder.parents):
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


@contextlib.contextmanager
def _locked(folder: Path, umask: int) -> Iterator[int]:
    folder.mkdir(parents=True, exist_ok=True)
    # A folder that was copied from a backup may be open to everyone.
    if folder.stat().st_mode & umask:
        folder.chmod(0o777 & ~umask)
    with (folder / "lock").open("a") as file:
        # The Redis of an `up` that was killed may need a moment to finish.
        for _ in range(30):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.1)
        else:
            raise StartError(f"another tokenspool uses {folder}; stop it, or set --data-dir")
        yield file.fileno()
