"""Install the programs for --tests, --images or --arm.

One that can be found already is left alone, and one that cannot be had is no error: a test without
its program is skipped.
"""

import os
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from scripts.debian_packages import from_apt, from_apt_unpacked, run
from tokenspool.errors import StartError
from tokenspool.workers import programs
from tokenspool.workers.outside.engines.llama_server import LlamaServerLauncher

BIN = Path(sys.prefix, "bin")


def from_conda_forge(package: str, program: str) -> Path:
    return programs.install(package) / program


def debian_postgres() -> Path | None:
    """Find Debian's server, which is not on PATH. Installing it would also make a cluster."""
    folder = Path("/usr/lib/postgresql")
    return max(folder.glob("*/bin/postgres"), default=None)


SOURCES: dict[str, list[Callable[[], Path | None]]] = {
    "redis-cli": [partial(from_conda_forge, "redis-server", "redis-cli")],
    "chromium": [
        partial(from_apt, "chromium", "usr/bin/chromium"),
        partial(from_apt_unpacked, "chromium", "usr/lib/chromium/chromium", "chromium"),
    ],
    "nginx": [
        partial(from_apt_unpacked, "nginx", "usr/sbin/nginx", "nginx"),
        partial(from_conda_forge, "nginx", "nginx"),
    ],
    "postgres": [
        debian_postgres,
        partial(from_conda_forge, "postgresql", "postgres"),
    ],
    "llama-server": [partial(LlamaServerLauncher.install, "cpu")],
    "docker-compose": [partial(from_conda_forge, "docker-compose", "docker-compose")],
    "prometheus": [partial(from_conda_forge, "prometheus", "prometheus")],
    "helm": [partial(from_conda_forge, "kubernetes-helm", "helm")],
    "etcd": [partial(from_conda_forge, "etcd", "etcd")],
    "kube-apiserver": [partial(from_conda_forge, "kubernetes-server", "kube-apiserver")],
    "ip": [partial(from_apt, "iproute2", "usr/sbin/ip")],
    "buildah": [partial(from_apt, "buildah", "usr/bin/buildah")],
    "debootstrap": [partial(from_apt, "debootstrap", "usr/sbin/debootstrap")],
    "qemu-aarch64": [partial(from_apt, "qemu-user", "usr/bin/qemu-aarch64")],
    "aarch64-linux-gnu-gcc": [
        partial(from_apt, "crossbuild-essential-arm64", "usr/bin/aarch64-linux-gnu-gcc")
    ],
}
WANTED = {
    "--images": ["buildah", "debootstrap"],
    "--arm": ["qemu-aarch64", "aarch64-linux-gnu-gcc"],
}
WANTED["--tests"] = [each for each in SOURCES if each not in WANTED["--images"] + WANTED["--arm"]]


def find_program(name: str) -> str | None:
    folders = os.pathsep.join([str(BIN), *programs.search_path(), "/usr/sbin"])
    found = shutil.which(name, path=folders)
    if found and name == "docker-compose":
        # Version 1 cannot read the files.
        return None if (run(found, "version", "--short") or "1.").startswith("1.") else found
    return found


def install(name: str) -> None:
    if find_program(name):
        return
    print(f"Installing {name}", flush=True)
    for source in SOURCES[name]:
        try:
            if program := source():
                (BIN / name).unlink(missing_ok=True)
                (BIN / name).symlink_to(program)
        except StartError as error:
            print(error, file=sys.stderr)
        if find_program(name):
            return
    print(f"No package manager here could supply {name} in a recent version.", file=sys.stderr)


if __name__ == "__main__":
    for each in WANTED[sys.argv[1]]:
        install(each)
