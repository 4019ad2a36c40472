"""Converting tables in child processes, so that no file can stall streams or use up memory."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, Literal
from weakref import WeakValueDictionary

from gevent.lock import Semaphore

from tokenspool.tasks.batches.files import File, Files
from tokenspool.tasks.grammars import confined
from tokenspool.web.batches.tables import child
from tokenspool.web.http.access.callers import caller
from tokenspool.web.http.request.errors import invalid
from tokenspool.web.http.services import services

log = logging.getLogger(__name__)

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
    try:
        return dict(confined.call(child.__name__, asked))
    except confined.OverLimitError:
        message = f"The file is nested too deeply, or took over {child.MAX_SECONDS} s. Split it."
        raise invalid("file_id", message) from None
    except RuntimeError as error:
        log.error("Reading a table failed: %r", error)
        message = "The file could not be read. Save it as CSV, and try that."
        raise invalid("file_id", message) from None
