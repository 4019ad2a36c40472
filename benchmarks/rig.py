"""Real Redis, API and worker processes on this machine, for benchmarks and tests to abuse."""

import contextlib
import functools
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self, TypeVar

import psutil
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tokenspool.commands.server.processes import die_with_parent
from tokenspool.commands.server.up.redis_program import find_or_install

T = TypeVar("T")
Launch = Callable[[list[str], Path, dict[str, str], Path], subprocess.Popen[bytes]]

TOKENSPOOL = (sys.executable, "-m", "tokenspool")
ROOT = Path(__file__).parent.parent


def wait_for(condition: Callable[[], T | None], seconds: float = 60, what: str = "") -> T:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what or condition}")
        time.sleep(0.02)
    return value


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def clean_environment() -> dict[str, str]:
    """So that no setting of a real deployment reaches these processes."""
    return {k: v for k, v in os.environ.items() if not k.startswith(("TOKENSPOOL_", "OTEL_"))}


def spawn(command: list[str], log: Path, env: dict[str, str], cwd: Path) -> subprocess.Popen[bytes]:
    with log.open("ab") as output:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=env,
            cwd=cwd,
            preexec_fn=_prepare_child,
        )


def _prepare_child() -> None:
    die_with_parent()
    # A write beyond RLIMIT_FSIZE then fails, as on a full disk, and does not kill.
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)


def _is_still(process: psutil.Process) -> bool:
    """Say whether every thread has stopped. The others run on until one has taken the signal."""
    still = (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    try:
        # Only Linux lets a thread be asked like a process.
        ids = [thread.id for thread in process.threads()] if psutil.LINUX else [process.pid]
        return all(psutil.Process(each).status() in still for each in ids)
    except psutil.NoSuchProcess:
        return not is_alive(process)


class Process:
    def __init__(
        self,
        command: Sequence[str],
        log: Path,
        env: dict[str, str] | None = None,
        cwd: Path = ROOT,
        launch: Launch = spawn,
    ):
        self.command, self.log, self._cwd, self._launch = list(command), log, cwd, launch
        self._env = clean_environment() | (env or {})
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self._log_start = log.tell()
        self.popen = self._launch(self.command, self.log, self._env, self._cwd)

    @property
    def output(self) -> str:
        """Since its latest start."""
        return self.log.read_bytes()[self._log_start :].decode(errors="replace")

    def says(self, pattern: str, seconds: float = 180) -> re.Match[str]:
        def said() -> re.Match[str] | None:
            has_ended = self.popen.poll() is not None
            if not (found := re.search(pattern, self.output)) and has_ended:
                raise RuntimeError(f"{self.command} ended:\n{self.output}")
            return found

        return wait_for(said, seconds, f"{pattern!r} in {self.log}")

    def family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.popen.poll() is None:
                own = psutil.Process(self.popen.pid)
                return [own, *own.children(recursive=True)]
        return []

    def signal_all(self, number: int) -> None:
        """Signal it and its children. After SIGSTOP, return only when all have stopped."""
        family = self.family()
        for each in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.send_signal(number)
        if number == signal.SIGSTOP:
            wait_for(lambda: all(map(_is_still, family)), what="a process to stop")

    def kill(self) -> None:
        family = self.family()
        self.signal_all(signal.SIGKILL)
        self.popen.wait()
        wait_for(lambda: not any(map(is_alive, family)))

    def terminate(self) -> int:
        self.popen.terminate()
        return self.popen.wait(60)


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@functools.cache
def redis_program() -> str:
    return find_or_install()[0]


class RedisServer(Process):
    def __init__(self, folder: Path, *options: str, env: dict[str, str] | None = None):
        folder.mkdir()
        self.folder, self.url = folder, f"unix://{folder}/sock"
        self.client = redis.Redis(
            unix_socket_path=f"{folder}/sock", decode_responses=True, retry=Retry(NoBackoff(), 0)
        )
        where = ["--dir", str(folder), "--port", "0", "--unixsocket", f"{folder}/sock"]
        super().__init__(
            [redis_program(), *where, "--save", "", "--appendonly", "yes", *options],
            folder / "log",
            env,
        )

    def start(self) -> None:
        super().start()
        wait_for(self._answers, what="Redis")

    @contextlib.contextmanager
    def full_disk(self) -> Iterator[None]:
        """Let no file of this server grow. Its AOF then fails as it would on a full disk."""
        process = psutil.Process(self.popen.pid)
        soft, hard = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (0, hard))
        try:
            yield
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.rlimit(psutil.RLIMIT_FSIZE, (soft, hard))

    def _answers(self) -> bool:
        try:
            return bool(self.client.ping())
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            if self.popen.poll() is not None:
                raise RuntimeError(f"Redis ended:\n{self.output}") from None
            return False


class Api(Process):
    @property
    def url(self) -> str:
        return self.says(r"Listening on (http://[\w.:\[\]]+)")[1]


class Worker(Process):
    @property
    def id(self) -> str:
        """It waits until the worker is serving."""
        return self.says(r"Worker (\S+) serves")[1]


class Rig:
    """Everything that it starts is killed when it closes. Processes start without being awaited."""

    def __init__(self, launch: Launch = spawn) -> None:
        """`launch` starts its APIs and workers."""
        self.launch = launch
        # A unix socket's path must be short.
        self._scratch = tempfile.TemporaryDirectory(prefix="rig-", dir="/tmp")
        self.folder = Path(self._scratch.name)
        self.processes: list[Process] = []
        self.program: Sequence[str] = TOKENSPOOL
        self.redis_url = ""

    def redis(self, *options: str, env: dict[str, str] | None = None) -> RedisServer:
        server = RedisServer(self.folder / f"redis-{len(self.processes)}", *options, env=env)
        self.processes.append(server)
        self.redis_url = self.redis_url or server.url
        return server

    def api(self, *options: str, port: int | None = None, env: dict[str, str] | None = None) -> Api:
        """It keeps its port when it is started again."""
        where = ["--redis-url", self.redis_url, "--port", str(port or free_port())]
        command = [*self.program, "api", *where, *options]
        env = {"TOKENSPOOL_LOCKED_FILE": str(self.folder / "locked"), **(env or {})}
        self.processes.append(api := Api(command, self._log(), env, launch=self.launch))
        return api

    def worker(self, *options: str, program: Sequence[str] | None = None) -> Worker:
        command = [*(program or [*self.program, "worker"]), "--redis-url", self.redis_url, *options]
        self.processes.append(worker := Worker(command, self._log(), launch=self.launch))
        return worker

    def run(self, *command: str, env: dict[str, str] | None = None, cwd: Path = ROOT) -> Process:
        self.processes.append(process := Process(command, self._log(), env, cwd))
        return process

    def _log(self) -> Path:
        return self.folder / f"{len(self.processes)}.log"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        for process in reversed(self.processes):
            process.kill()
        self._scratch.cleanup()
