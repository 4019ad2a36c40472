"""Converting tables in child processes, so that no file can stall streams or use up memory."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakValueDictionary

from gevent.lock import Semaphore

from tokenspool.tasks import confined
from tokenspool.tasks.batches.files import File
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
    task: child.Task, table: File, options: dict[str, Any], **so_far: Iterable[File]
) -> Iterator[tuple[dict[str, Any], Path]]:
    """Give the report, and the folder of what was written. A report with a `problem` is a refusal.

    `so_far` has the files of a batch of this table, by their names in the child's folder.
    """
    turn, files = _turns.setdefault(caller().owner, Semaphore()), {"table": [table], **so_far}
    with turn, _processes, TemporaryDirectory(prefix="tokenspool-") as folder:
        for name in child.INPUTS:
            _fetch(files.get(name, ()), Path(folder, name))
        asked = {"folder": folder, "task": task, "name": table.name, "options": options}
        yield _run(asked), Path(folder)


def _fetch(files: Iterable[File], path: Path) -> None:
    with path.open("wb") as copy:
        for file in files:
            copy.writelines(services().files.read(file))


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
