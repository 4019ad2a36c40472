"""Running a function in a child process, with limits on its time, memory and stack.

A user's input can overflow a native stack or run for minutes, and a thread cannot be stopped.
Starting Python takes far longer than most calls, so the child stays, and forks for each call.
It never reads a call itself, so nothing of one call is left for the next.
"""

import atexit
import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from typing import Any

MAX_SECONDS = 10
MAX_MEMORY_BYTES = 2 * 2**30
# Well below a worker's, so that a grammar which passes here cannot overflow there.
MAX_STACK_BYTES = 2**20
MAX_FAULT_CHARACTERS = 1000

# By module. There are as many as have been called at once, which each caller limits.
_idle: defaultdict[str, list["subprocess.Popen[bytes]"]] = defaultdict(list)


class OverLimitError(Exception):
    """The child ran out of time, memory or stack."""


def call(module: str, argument: Any) -> Any:
    """Run a module whose main program calls `serve`, and return its function's result.

    The argument is bytes, or what JSON can hold.
    """
    child, line = _child_for(module), b""
    assert child.stdin
    assert child.stdout
    assert child.stderr
    try:
        with contextlib.suppress(BrokenPipeError):
            is_bytes = isinstance(argument, bytes)
            data = argument if is_bytes else json.dumps(argument).encode()
            child.stdin.writelines([b" %d %d\n" % (is_bytes, len(data)), data])
            child.stdin.flush()
        if (line := child.stdout.readline()).endswith(b"\n"):
            result, fault = json.loads(line)
        elif not (fault := child.stderr.read().decode(errors="replace")) or child.wait() <= 0:
            raise OverLimitError(f"it is nested too deeply, or takes over {MAX_SECONDS} seconds")
    finally:
        if line.endswith(b"\n"):
            _idle[module].append(child)
        else:
            _end(child)
    if fault:
        raise RuntimeError(f"{module} failed: {fault[-MAX_FAULT_CHARACTERS:]}")
    return result


def _child_for(module: str) -> "subprocess.Popen[bytes]":
    with contextlib.suppress(IndexError):
        while (child := _idle[module].pop()).poll() is not None:
            _end(child)
        return child
    # It reads what users send, and has no use for the keys and addresses in the settings.
    env = {k: v for k, v in os.environ.items() if not k.startswith("TOKENSPOOL_")}
    command, pipe = [sys.executable, "-P", "-m", module], subprocess.PIPE
    return subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True
    )


def _end(child: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError), child:
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)


@atexit.register
def _end_idle() -> None:
    while _idle:
        for child in _idle.popitem()[1]:
            _end(child)


def serve(function: Callable[[Any], Any], seconds: int = MAX_SECONDS) -> None:
    """Be the child, until its input ends or a fork gives no answer.

    A call begins with a space, and its answer is a line of JSON. The child reads only that space,
    and writes only that line's end.
    """
    while os.read(sys.stdin.fileno(), 1):
        if not os.fork():
            try:
                _run_confined(function, seconds)
            finally:
                os._exit(1)
        if os.wait()[1]:
            return
        print(flush=True)


def _run_confined(function: Callable[[Any], Any], seconds: int) -> None:
    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: seconds,
        resource.RLIMIT_DATA: MAX_MEMORY_BYTES,
    }
    for name, limit in limits.items():
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(name, (limit, limit))
    # Nobody reads a library's warnings, so they would fill the pipe.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())

    def answer() -> None:
        try:
            is_bytes, size = map(int, sys.stdin.buffer.readline().split())
            data = sys.stdin.buffer.read(size)
            text = json.dumps([function(data if is_bytes else json.loads(data)), ""])
        except (RecursionError, MemoryError):
            return
        except BaseException:  # A panic in Rust is no Exception.
            text = json.dumps([None, traceback.format_exc()])
        print(text, end="", flush=True)
        os._exit(0)

    threading.stack_size(MAX_STACK_BYTES)
    thread = threading.Thread(target=answer)
    thread.start()
    thread.join()
