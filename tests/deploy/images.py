"""Building the Dockerfile's images with buildah, which needs no engine and no registry.

Debian's own Python, in a root made by debootstrap, stands in for the official base image.
Containers have their own files and user, and share the host's network.
"""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.rig import ROOT
from scripts.debian_packages import TOOLS

BASE = "localhost/base"
PACKAGES = "ca-certificates,python3-venv,python-is-python3"
# This machine's, which may know a proxy on the way to conda-forge.
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
CHROOT = ("--isolation", "chroot")


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout.strip()


class Images:
    """A store of images and containers in a folder of its own."""

    def __init__(self, buildah, debootstrap, folder):
        self._folder = folder
        where = ("--root", str(folder / "storage"), "--runroot", str(folder / "run"))
        self.buildah = (buildah, "--storage-driver", "vfs", *where)
        if not (root := TOOLS / "bookworm").exists():
            fresh = folder / "bookworm"
            run(debootstrap, "--variant=minbase", f"--include={PACKAGES}", "bookworm", fresh)
            run("mv", fresh, root)
        empty = self.call("from", "scratch")
        self.call("add", empty, root, "/")
        self.call("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", empty)
        self.call("commit", "--rm", "--disable-compression", empty, BASE)
        self._built = set()

    def call(self, *arguments):
        return run(*self.buildah, *arguments)

    def container(self, target):
        """Return a new container of a target of the Dockerfile, built on first use."""
        if target not in self._built:
            index = ("--build-arg", "TORCH_INDEX=") if _pip_has_torch_for_the_cpu() else ()
            mounts = [f"--volume={each}:ro" for each in self._host_pip()]
            if target == "redis":
                mounts.append(f"--volume={CERTIFICATES}:{CERTIFICATES}:ro")
            how = (*CHROOT, "--pull-never", "--from", BASE, *mounts, *index)
            self.call("bud", *how, "--target", target, "--tag", target, ROOT)
            self._built.add(target)
        return Container(self, f"localhost/{target}")

    def _host_pip(self):
        """Return the mounts by which pip in a build finds packages as this machine's does."""
        listed = run(sys.executable, "-m", "pip", "config", "list")
        found = re.findall(r"^.*\.(cert|find-links|index-url)=(.*)", listed, re.MULTILINE)
        settings = {name: ast.literal_eval(value) for name, value in found}
        lines = ["[global]", "timeout = 180", *(f"{k} = {v}" for k, v in settings.items())]
        (file := self._folder / "pip.conf").write_text("\n".join(lines))
        paths = [each for each in " ".join(settings.values()).split() if Path(each).exists()]
        return [f"{file}:/etc/pip.conf", *(f"{each}:{each}" for each in paths)]


class Container:
    def __init__(self, images, image):
        self._images = images
        self.name = images.call("from", "--pull-never", image)

    def command(self, *arguments, options=()):
        """Return the host's command that runs these arguments in the container."""
        return [*self._images.buildah, "run", *CHROOT, *options, self.name, "--", *arguments]

    def run(self, line):
        return run(*self.command("sh", "-c", line))

    def add(self, source, target):
        self._images.call("add", "--chmod", "755", self.name, source, target)

    @property
    def root(self):
        return Path(self._images.call("mount", self.name))


def _pip_has_torch_for_the_cpu():
    """Tell whether pip's own index has it. If so, the build needs no further index."""
    question = "install --quiet --dry-run --ignore-installed --no-deps --report - torch"
    report = run(sys.executable, "-m", "pip", *question.split(), "-c", ROOT / "requirements.lock")
    [torch] = json.loads(report)["install"]
    return torch["metadata"]["version"].endswith("+cpu")
