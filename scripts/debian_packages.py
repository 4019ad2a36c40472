"""Getting a program from Debian's packages, with no service started and no password asked for."""

import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

TOOLS = Path(__file__).resolve().parent.parent / ".tools"
# The last two keep a package's scripts from starting a service, under systemd and under init.
UNATTENDED = {"DEBIAN_FRONTEND": "noninteractive", "SYSTEMD_OFFLINE": "1", "RUNLEVEL": "1"}
AS_ROOT = () if os.geteuid() == 0 else ("sudo", "-n")


def run(*command: str | Path, cwd: str | None = None) -> str | None:
    """Its output, or None if it fails."""
    if not shutil.which(command[0]):
        return None
    done = subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, cwd=cwd
    )
    return None if done.returncode else done.stdout


def from_apt(package: str, path: str) -> Path | None:
    """Only for a package that has no service of its own."""
    settings = [f"{name}={value}" for name, value in UNATTENDED.items()]
    install = (*AS_ROOT, "env", *settings, "apt-get", "install", "-y", "--no-install-recommends")
    if run(*install, package) is None and _update_apt():
        run(*install, package)
    return _if_there(Path("/", path))


def from_apt_unpacked(package: str, path: str, name: str) -> Path | None:
    """Unpack a package and the libraries that it lacks here. It needs no root, and runs nothing."""
    prefix = TOOLS / f"{name}-deb"
    with tempfile.TemporaryDirectory() as downloads:
        if not (_download(package, downloads) or (_update_apt() and _download(package, downloads))):
            return None
        prefix.mkdir(parents=True, exist_ok=True)
        for archive in Path(downloads).glob("*.deb"):
            run("dpkg", "--extract", archive, prefix)
    if not (program := _if_there(prefix / path)):
        return None
    libraries = ":".join(sorted({str(each.parent) for each in prefix.rglob("*.so*")}))
    wrapper = prefix / name
    wrapper.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH="{libraries}" exec "{program}" "$@"\n')
    wrapper.chmod(0o755)
    return wrapper


def _download(package: str, folder: str) -> bool:
    plan = run("apt-get", "install", "--simulate", "--no-install-recommends", package) or ""
    lacking = {line.split()[1] for line in plan.splitlines() if line.startswith("Inst ")}
    return run("apt-get", "download", *lacking | {package}, cwd=folder) is not None


@functools.cache
def _update_apt() -> bool:
    return run(*AS_ROOT, "apt-get", "update") is not None


def _if_there(path: Path) -> Path | None:
    return path if path.exists() else None
