"""Getting other people's programs, each into an environment of its own in the user's cache."""

import asyncio
import contextlib
import fcntl
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from tokenspool.errors import StartError, first_line
from tokenspool.units import show_bytes
from tokenspool.workers.outside.launching.process_group import ProcessGroup

log = logging.getLogger(__name__)

MAX_INSTALL_SECONDS = 3600
MAX_CAUSE_CHARACTERS = 400
SECONDS_BETWEEN_REPORTS = 2
# A program is linked to its own path, so it cannot be unpacked aside and then moved into place.
COMPLETE = "complete"
UV_VERSION = ">=0.12,<1"
# The lines of an installer that are shown. uv has one for each large package, with its size.
PROGRESS = re.compile(r"Download(ing|ed) |(Resolved|Prepared|Installed) \d+ packages")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tokenspool").absolute()


def programs_folder() -> Path:
    return cache_folder() / "programs"


def search_path(environments: str = "*") -> list[str]:
    """List where programs may be: PATH, this environment, and those that match a pattern."""
    installed = sorted(programs_folder().glob(f"{environments}/{COMPLETE}"), reverse=True)
    own = [Path(sys.prefix), *(mark.parent for mark in installed)]
    return [*os.get_exec_path(), *(str(each / "bin") for each in own)]


def install(package: str, constraint: str = "", suffix: str = "") -> Path:
    """Get conda-forge's newest version that meets a constraint, such as `>=7`. Return its bin.

    Its environment is named PACKAGE-VERSION, with `suffix` to tell builds of one version apart.
    """
    log.info("Getting %s from conda-forge, into %s", package, programs_folder())
    # In a process of its own, since the installer starts threads and the caller forks.
    command = [sys.executable, "-P", "-m", __name__, package, constraint, suffix]
    with _alone(package, f"{package}{constraint} could not be installed from conda-forge") as lock:
        return Path(_run(command, lock)[-1], "bin")


def install_with_uv(name: str, arguments: Sequence[str]) -> Path:
    """Make the Python environment `name` by `uv pip install ARGUMENTS`. Return its bin."""
    folder = programs_folder() / name
    with _alone(name, f"{name} could not be installed by uv") as lock:
        if not (folder / COMPLETE).exists():
            # In the current folder, it would read the settings of the user's own project.
            uv = [str(install("uv", UV_VERSION) / "uv"), "--directory", str(folder.parent)]
            shutil.rmtree(folder, ignore_errors=True)
            _run([*uv, "venv", "--python", sys.executable, str(folder)], lock)
            _run([*uv, "pip", "install", "--python", str(folder), *arguments], lock)
            (folder / COMPLETE).touch()
    return folder / "bin"


@contextlib.contextmanager
def _alone(name: str, failure: str) -> Iterator[IO[str]]:
    """Wait for any other process that installs this, and begin an error with `failure`."""
    try:
        programs_folder().mkdir(parents=True, exist_ok=True)
        with (programs_folder() / f"{name}.lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Waiting for another process that installs %s", name)
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock
    except OSError as error:
        raise StartError(f"{failure}: {first_line(error)}") from error


def _run(command: list[str], lock: IO[str]) -> list[str]:
    """Run an installer, log its progress, and return its other lines. It ends if we do."""
    group, said, began_at = ProcessGroup(), [], time.monotonic()
    deadline = threading.Timer(MAX_INSTALL_SECONDS, group.signal, [signal.SIGKILL])
    deadline.start()
    try:
        installer = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            pass_fds=[lock.fileno()],  # Nobody else may begin until it has gone.
            process_group=group.id,
        )
        with installer.stdout or contextlib.nullcontext(()) as lines:
            for line in map(str.strip, lines):
                if PROGRESS.match(line):
                    log.info("%s", line)
                else:
                    said.append(line)
        installer.wait()
    finally:
        deadline.cancel()
        group.kill()
    if installer.returncode < 0:
        is_late = time.monotonic() - began_at >= MAX_INSTALL_SECONDS
        raise OSError(f"it took over {MAX_INSTALL_SECONDS} s" if is_late else "it was killed")
    if installer.returncode:
        first = next((i for i, line in enumerate(said) if line.startswith(("error", "\xd7"))), -1)
        raise OSError(" ".join(said[first:]).removeprefix("error: ")[:MAX_CAUSE_CHARACTERS])
    return said


async def _from_conda_forge(package: str, constraint: str, suffix: str) -> Path:
    import rattler

    mirror = os.environ.get("CONDA_CHANNEL_ALIAS")
    channel = rattler.Channel("conda-forge", rattler.ChannelConfig(mirror) if mirror else None)
    host = rattler.VirtualPackage.detect()
    records = await rattler.solve([channel], [package + constraint], virtual_packages=host)
    version = next(each.version for each in records if each.name.normalized == package)
    folder = programs_folder() / f"{package}-{version}{suffix}"
    if (folder / COMPLETE).exists():
        return folder
    sizes = {each.name.normalized: each.size or 0 for each in records}
    names, fetched, total = list(sizes), dict.fromkeys(sizes, 0), show_bytes(sum(sizes.values()))

    class Progress(rattler.InstallerReporter):
        shown_at = time.monotonic()

        def on_populate_cache_start(self, operation: int, package_name: str) -> int:
            return names.index(package_name)

        def on_download_start(self, cache_entry: int) -> int:
            return cache_entry

        def on_download_progress(self, download_idx: int, progress: int, _: int | None) -> None:
            fetched[names[download_idx]] = progress
            if time.monotonic() > self.shown_at + SECONDS_BETWEEN_REPORTS:
                self.shown_at = time.monotonic()
                print(f"Downloaded {show_bytes(sum(fetched.values()))} of {total}", flush=True)

    print(f"Downloading {package} {version} and what it needs: {total}", flush=True)
    shutil.rmtree(folder, ignore_errors=True)
    reporter = Progress()  # type: ignore[abstract]
    await rattler.install(records, folder, execute_link_scripts=False, reporter=reporter)
    (folder / COMPLETE).touch()
    return folder


if __name__ == "__main__":
    try:
        outcome, status = str(asyncio.run(_from_conda_forge(*sys.argv[1:]))), 0
    except Exception as error:
        outcome, status = f"error: {error}", 1
    print(outcome, flush=True)
    os._exit(status)  # rattler's threads can crash an interpreter that is shutting down.
