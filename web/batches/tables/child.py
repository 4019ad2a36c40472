"""The child process that turns a table into requests, or writes it back with the answers.

It works in a folder that has the files of INPUTS, of which all but the table may be empty. It
writes those of OUTPUTS there, and returns a report.
"""

import os
import signal
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, Literal

from tokenspool.errors import StartError
from tokenspool.tables.template import NoSuchColumnError
from tokenspool.tasks import confined
from tokenspool.web.batches.tables.answers import Answers
from tokenspool.web.batches.tables.shown import show_columns, show_shape
from tokenspool.web.batches.tables.table import HINTS, TOO_BIG, Table

MAX_SECONDS = 300
INPUTS = ("table", "earlier", "requests", "results")
OUTPUTS = ("out", "kept")

Task = Literal["requests", "results", "answers"]


def convert(folder: str, task: Task, name: str, options: dict[str, Any]) -> dict[str, Any]:
    os.chdir(folder)
    shape: dict[str, Any] = {}
    with ExitStack() as files:
        file, *so_far = (files.enter_context(Path(each).open("rb")) for each in INPUTS)
        out, kept = (files.enter_context(Path(each).open("wb")) for each in OUTPUTS)
        try:
            table = Table(file, name, options)
            shape, answers = show_shape(table.source.shape), Answers(*so_far)
            if task == "requests":
                return shape | table.requests(answers, options.get("sample"), out, kept)
            if task == "results":
                return table.results(answers, out)
            return table.first_answers(answers)
        except NoSuchColumnError as error:
            report = shape | {"problem": str(error), "columns": show_columns(error.columns)}
            # Naming a column vouches for the header, so a doubtful one gets no suggestion.
            is_in_doubt = shape["first_rows"] and shape["header_row"] is None
            if error.columns and not is_in_doubt and not options.keys() & {"column", "template"}:
                same = {each: shape[each] for each in HINTS if shape.get(each) is not None}
                first = {"column": error.columns[0]}
                report["wordiest_column"] = _suggestion(file, name, options | same | first)
            return report
        except StartError as error:
            return shape | {"problem": str(error)}
        except MemoryError:
            return {
                "problem": f"It needs over {confined.MAX_MEMORY_BYTES:,} bytes of memory. {TOO_BIG}"
            }


def _suggestion(file: IO[bytes], name: str, options: dict[str, Any]) -> str | None:
    with suppress(StartError):
        return Table(file, name, options).wordiest_column()
    return None


def _answer(asked: dict[str, Any]) -> dict[str, Any]:
    signal.alarm(MAX_SECONDS)  # On a busy machine, its time on the CPU may never add up to that.
    return convert(**asked)


if __name__ == "__main__":
    os.nice(10)
    # openpyxl imports numpy, which reserves memory for each thread.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    confined.serve(_answer, MAX_SECONDS)
