"""Running a client command as a user does, always against a server that the test names."""

import contextlib
import subprocess

from benchmarks.rig import TOKENSPOOL, clean_environment


@contextlib.contextmanager
def started(url, *arguments, env=None):
    command = [*TOKENSPOOL, *map(str, arguments), "--url", url]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=clean_environment() | (env or {}), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(process, stdin=b""):
    out, err = process.communicate(stdin, timeout=120)
    assert b"Traceback" not in err, err.decode()
    return subprocess.CompletedProcess(process.args, process.returncode, out.decode(), err.decode())


def tokenspool(url, *arguments, stdin=b"", env=None):
    with started(url, *arguments, env=env) as process:
        return finished(process, stdin)
