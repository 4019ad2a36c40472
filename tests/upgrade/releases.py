"""Running a released commit, or the present code, as a user does."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import releases
from benchmarks.rig import TOKENSPOOL, Api, Worker, clean_environment, free_port, redis_program
from tests.deployment import SCRIPTED_WORKER, Deployment

WITNESS = Path(__file__).parent / "witness"


def extract(commit, cache):
    try:
        return releases.extract(commit, cache)
    except releases.ShallowCloneError as error:
        pytest.skip(str(error))


class Version:
    """The code in one folder. `loaded` is where its processes note their modules' files."""

    def __init__(self, folder, loaded):
        self.folder, self._loaded = folder.resolve(), loaded
        loaded.touch()
        path = os.pathsep.join(map(str, (self.folder, WITNESS)))
        self.env = {"PYTHONPATH": path, "LOADED_MODULES_FILE": str(loaded)}
        # A release looks for Redis only there.
        self.env["PATH"] = f"{Path(redis_program()).parent}{os.pathsep}{os.environ['PATH']}"

    def python(self, *arguments, stdin=""):
        with subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=clean_environment() | self.env,
            cwd=self.folder,
            text=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        ) as process:
            try:
                out, err = process.communicate(stdin, timeout=120)
            finally:
                process.kill()
        self.check_runs_in(process.pid)
        assert "Traceback" not in err, err
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def command(self, *arguments, status=0):
        """What `tokenspool` prints for these arguments. It must exit with `status`."""
        done = self.python("-m", "tokenspool", *arguments)
        assert done.returncode == status, done
        return done.stdout

    def check_runs_in(self, *pids):
        """Check that these processes loaded this version, and that none loaded another."""
        noted = [line.split(" ", 1) for line in self._loaded.read_text().splitlines()]
        assert set(pids) <= {int(pid) for pid, _ in noted}, f"{pids} do not run {self.folder}"
        foreign = {file for _, file in noted if not Path(file).is_relative_to(self.folder)}
        assert not foreign, f"not of {self.folder}: {foreign}"


class MixedDeployment(Deployment):
    """Each of its processes runs the version that it is given."""

    def api_of(self, version, *options, port=None):
        where = ["--redis-url", self.redis_url, "--port", str(port or free_port())]
        return self._start(Api, version, [*TOKENSPOOL, "api", *where, *options])

    def worker_of(self, version, *options):
        command = [*SCRIPTED_WORKER, "--redis-url", self.redis_url, *options]
        return self._start(Worker, version, command)

    def up_of(self, version, data_dir, *options):
        where = ["--data-dir", str(data_dir), "--port", str(free_port())]
        return self._start(Up, version, [*TOKENSPOOL, "up", *where, *map(str, options)])

    def _start(self, kind, version, command):
        process = kind(command, self._log(), version.env, version.folder)
        process.version = version
        self.processes.append(process)
        return process


class Up(Api):
    @property
    def url(self):
        return self.says(r"is ready at (\S+)\. ")[1]


def until_serving(*processes):
    """Wait for the processes, and check which code they and their children run."""
    for process in processes:
        assert process.id if isinstance(process, Worker) else process.url
        pids = [process.popen.pid]
        if isinstance(process, Up):
            children = process.family()[0].children()
            pids += [each.pid for each in children if "-m tokenspool" in " ".join(each.cmdline())]
            assert len(pids) >= 3, "`up` has an API, and a worker or its fork server"
        process.version.check_runs_in(*pids)
