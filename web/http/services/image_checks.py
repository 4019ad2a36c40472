"""Checking image files in child processes, where a decoder can neither stall nor crash the API."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from typing import Any

import gevent

MAX_CHECK_SECONDS = 20
BYTES_PER_WRITE = 2**16


class ImageError(Exception):
    """An image cannot be taken. The message gives the cause and the cure, with no full stop."""

    def __init__(self, message: str, code: str = "invalid_image"):
        super().__init__(message)
        self.code = code


class ImageChecks:
    """Each caller at a time has a child, which then stays for the next."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []

    def measure(self, data: bytes) -> tuple[int, int]:
        """Return an image's upright width and height, or raise ImageError."""
        child, answer = self._child(), None
        try:
            with suppress(OSError, ValueError), gevent.Timeout(MAX_CHECK_SECONDS, TimeoutError):
                answer = _ask(child, data)
        finally:
            if answer is None:
                _end(child)
            else:
                self._idle.append(child)
        if not isinstance(answer, list):
            slow = f"it is damaged, or takes over {MAX_CHECK_SECONDS} seconds to decode"
            raise ImageError(answer or f"{slow}. Save it again")
        return answer[0], answer[1]

    def _child(self) -> "subprocess.Popen[bytes]":
        while self._idle:
            if (child := self._idle.pop()).poll() is None:
                return child
            _end(child)
        # It reads what users send, and has no use for the keys and addresses in the settings.
        env = {k: v for k, v in os.environ.items() if not k.startswith("TOKENSPOOL_")}
        command = [sys.executable, "-P", "-W", "ignore", "-m", "tokenspool.tasks.images.check"]
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)
        if not (child.stdout and child.stdout.readline()):
            _end(child)
            raise RuntimeError("The program that checks images did not start")
        return child


def _ask(child: "subprocess.Popen[bytes]", data: bytes) -> Any:
    assert child.stdin
    assert child.stdout
    child.stdin.write(b"%d\n" % len(data))
    for start in range(0, len(data), BYTES_PER_WRITE):
        child.stdin.write(data[start : start + BYTES_PER_WRITE])
    child.stdin.flush()
    return json.loads(child.stdout.readline())


def _end(child: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), child:
        child.kill()
