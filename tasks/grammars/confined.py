"""Running a function in a child process, with limits on its time, memory and stack.

A user's schema can overflow a native stack or run for minutes, and a thread cannot be stopped.
"""

import contextlib
import json
import os
import resource
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

MAX_SECONDS = 10
MAX_MEMORY_BYTES = 2 * 2**30
# Well below a worker's, so that a grammar which passes here cannot overflow there.
MAX_STACK_BYTES = 2**20


class OverLimitError(Exception):
    """The child ran out of time, memory or stack."""


def call(module: str, argument: Any) -> Any:
    """Run a module whose main program calls `serve`, and return its function's result."""
    command = [sys.executable, "-P", "-m", module]
    sent = json.dumps(argument).encode()
    # It reads what users send, and has no use for the keys and addresses in the settings.
    env = {k: v for k, v in os.environ.items() if not k.startswith("TOKENSPOOL_")}
    child = subprocess.run(command, input=sent, capture_output=True, check=False, env=env)
    if child.returncode > 0:
        raise RuntimeError(f"{module} failed: {child.stderr.decode(errors='replace')[-1000:]}")
    if child.returncode or not child.stdout:
        raise OverLimitError(f"it is nested too deeply, or takes over {MAX_SECONDS} seconds")
    return json.loads(child.stdout)


def serve(function: Callable[[Any], Any], seconds: int = MAX_SECONDS) -> None:
    """Be the child: read the argument, and print the function's result."""
    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: seconds,
        resource.RLIMIT_DATA: MAX_MEMORY_BYTES,
    }
    for name, limit in limits.items():
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(name, (limit, limit))

    def answer() -> None:
        with contextlib.suppress(RecursionError, MemoryError):
            sys.stdout.write(json.dumps(function(json.load(sys.stdin.buffer))))

    def crash(fault: threading.ExceptHookArgs) -> None:
        threading.__excepthook__(fault)
        os._exit(1)

    threading.excepthook = crash
    threading.stack_size(MAX_STACK_BYTES)
    thread = threading.Thread(target=answer)
    thread.start()
    thread.join()
