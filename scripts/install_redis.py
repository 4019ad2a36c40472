"""Put a Redis server in this Python environment's bin folder, unless one can be found already.

It starts no service and never asks for a password. If no package manager can supply a server,
`tokenspool up` says so and keeps its jobs in memory.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from tokenspool.up.storage import find_server

TOOLS = Path(__file__).resolve().parent.parent / ".tools"


def run(*command: str | Path, cwd: str | None = None) -> str | None:
    """Its output, or None if it fails."""
    if not shutil.which(command[0]):
        return None
    quiet = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    done = subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, env=quiet, cwd=cwd
    )
    return None if done.returncode else done.stdout


def from_conda_forge() -> Path | None:
    prefix = TOOLS / "redis"
    for manager in ("micromamba", "mamba", "conda"):
        channel = ("--override-channels", "-c", "conda-forge")
        if run(manager, "create", "-y", "-p", prefix, *channel, "redis-server") is not None:
            return prefix / "bin" / "redis-server"
    return None


def from_apt() -> Path | None:
    """Debian's server is a link to this program, in a package that would also start a service."""
    root = () if os.geteuid() == 0 else ("sudo", "-n")
    install = (*root, "apt-get", "install", "-y", "--no-install-recommends", "redis-tools")
    if run(*install) is None:
        run(*root, "apt-get", "update")
        run(*install)
    found = shutil.which("redis-check-rdb")
    return Path(found) if found else None


def from_apt_without_root() -> Path | None:
    """Unpack the package, and the libraries that it lacks, into the project's own folder."""
    plan = run("apt-get", "install", "--simulate", "--no-install-recommends", "redis-tools") or ""
    packages = [line.split()[1] for line in plan.splitlines() if line.startswith("Inst ")]
    prefix = TOOLS / "redis-deb"
    with tempfile.TemporaryDirectory() as downloads:
        if not packages or run("apt-get", "download", *packages, cwd=downloads) is None:
            return None
        prefix.mkdir(parents=True, exist_ok=True)
        for package in Path(downloads).glob("*.deb"):
            run("dpkg", "--extract", package, prefix)
    (prefix / "usr/bin/redis-check-rdb").rename(server := prefix / "usr/bin/redis-server")
    libraries = ":".join(sorted({str(each.parent) for each in prefix.rglob("*.so*")}))
    wrapper = prefix / "redis-server"
    wrapper.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH="{libraries}" exec "{server}" "$@"\n')
    wrapper.chmod(0o755)
    return wrapper


def from_brew() -> Path | None:
    prefix = run("brew", "install", "redis") is not None and run("brew", "--prefix", "redis")
    return Path(prefix.strip(), "bin", "redis-server") if prefix else None


def main() -> None:
    sources: list[Callable[[], Path | None]]
    sources = [from_conda_forge, from_apt, from_apt_without_root, from_brew]
    link = Path(sys.prefix, "bin", "redis-server")
    if not find_server():
        print("Installing Redis", flush=True)
    for source in sources:
        if not find_server() and (program := source()):
            link.unlink(missing_ok=True)
            link.symlink_to(program)
    if not find_server():
        print("No package manager here could supply Redis 7 or later.", file=sys.stderr)


if __name__ == "__main__":
    main()
