"""The released commits, and their files, to run beside the present code."""

import compileall
import subprocess
import tempfile
from pathlib import Path

from benchmarks.rig import ROOT

# Add a release's commit when it is made. The upgrade tests run against each.
RELEASES = {
    "v1": "9908c3c90b95f0565ec2667a3e0aafed464fde7e",
    "v2": "cf60d08323bf75fbe5b2eee748a73abe53d41680",
}
LAST_RELEASE = [*RELEASES.values()][-1]


class ShallowCloneError(RuntimeError):
    pass


def extract(commit: str, cache: Path) -> Path:
    """Return the folder that holds the commit's files."""
    if not (folder := cache / commit).exists():
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
        if archive.returncode:
            reason = archive.stderr.decode()
            raise ShallowCloneError(f"a full git clone is needed for {commit}: {reason}")
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            (fresh := Path(scratch, commit)).mkdir()
            subprocess.run(["tar", "-x", "-C", fresh], input=archive.stdout, check=True)
            compileall.compile_dir(fresh, quiet=1)  # Its processes may write no bytecode.
            try:
                fresh.rename(folder)
            except OSError:
                if not folder.exists():  # If it does, another process was first.
                    raise
    return folder
