"""Getting other people's programs from conda-forge, into the user's cache folder."""

import asyncio
import fcntl
import logging
import os
import subprocess
import sys
from pathlib import Path

from tokenspool.errors import StartError, first_line

log = logging.getLogger(__name__)

MAX_INSTALL_SECONDS = 600
# A program is linked to its own path, so it cannot be unpacked aside and then moved into place.
COMPLETE = "complete"


def programs_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "tokenspool", "programs")


def search_path() -> list[str]:
    """List where programs may be: PATH, this environment, and what `install` has installed."""
    installed = sorted(programs_folder().glob(f"*/{COMPLETE}"), reverse=True)
    own = [Path(sys.prefix), *(mark.parent for mark in installed)]
    return [*os.get_exec_path(), *(str(each / "bin") for each in own)]


def install(package: str, constraint: str = "") -> Path:
    """Install a package's newest version that meets a constraint, such as `>=7`. Return its bin."""
    log.info("Getting %s from conda-forge, into %s", package, programs_folder())
    # In a process of its own, since the installer starts threads and the caller forks.
    command = [sys.executable, "-P", "-m", __name__, package, constraint]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=MAX_INSTALL_SECONDS)
    except subprocess.TimeoutExpired:
        raise StartError(f"conda-forge gave no {package} in {MAX_INSTALL_SECONDS} s") from None
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise StartError(f"{package}{constraint} could not be installed from conda-forge: {cause}")
    return Path(done.stdout.strip(), "bin")


async def _install(package: str, constraint: str) -> Path:
    import rattler

    host = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [package + constraint], virtual_packages=host)
    version = next(each.version for each in records if each.name.normalized == package)
    folder = programs_folder() / f"{package}-{version}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        await rattler.install(records, folder, execute_link_scripts=False, show_progress=False)
        (folder / COMPLETE).touch()
    return folder


if __name__ == "__main__":
    try:
        print(asyncio.run(_install(*sys.argv[1:])))
    except Exception as error:
        sys.exit(first_line(error))
