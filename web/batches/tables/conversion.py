"""Reading or writing a table in a process of its own, a few at a time."""

import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, Literal
from weakref import WeakValueDictionary

from gevent import subprocess
from gevent.lock import Semaphore

from tokenspool.tasks.batches.files import File, Files
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.request.errors import invalid
from tokenspool.web.http.services import services

log = logging.getLogger(__name__)

PROGRAM = (sys.executable, "-m", "tokenspool.commands.server.convert")
MAX_SECONDS = 300
MAX_PROCESSES = 2

_processes = Semaphore(MAX_PROCESSES)
# A key has one at a time, so that it cannot keep the others waiting.
_turns: WeakValueDictionary[str, Semaphore] = WeakValueDictionary()


@contextmanager
def converted(
    task: Literal["requests", "results"],
    table: File,
    options: dict[str, Any],
    requests: Iterable[File] = (),
    answers: Iterable[File] = (),
) -> Iterator[tuple[dict[str, Any], IO[bytes]]]:
    """Give the report and the file that was written. A report with a `problem` is a refusal."""
    turn = _turns.setdefault(caller().owner, Semaphore())
    with turn, _processes, TemporaryDirectory(prefix="tokenspool-") as folder:
        _fetch([table], Path(folder, "table"))
        _fetch(requests, Path(folder, "requests"))
        _fetch(answers, Path(folder, "answers"))
        report = _run({"folder": folder, "task": task, "name": table.name, "options": options})
        with Path(folder, "out").open("rb") as out:
            yield report, out


def _fetch(files: Iterable[File], path: Path) -> None:
    with path.open("wb") as copy:
        for file in files:
            copy.writelines(Files(services().redis).read(file))


def _run(asked: dict[str, Any]) -> dict[str, Any]:
    # It reads users' files, and has no use for the keys and addresses in the settings.
    env = {k: v for k, v in os.environ.items() if not k.startswith("TOKENSPOOL_")}
    env["OPENBLAS_NUM_THREADS"] = "1"  # openpyxl imports numpy, which reserves memory for each.
    given = json.dumps(asked).encode()
    try:
        done = subprocess.run(
            PROGRAM, input=given, capture_output=True, timeout=MAX_SECONDS, env=env
        )
    except subprocess.TimeoutExpired:
        raise invalid("file_id", f"The file took over {MAX_SECONDS} s. Split it.") from None
    if done.returncode:
        log.error("Reading a table ended with %d: %r", done.returncode, done.stderr[-2000:])
        raise invalid("file_id", "The file could not be read. Save it as CSV, and try that.")
    return dict(json.loads(done.stdout))
