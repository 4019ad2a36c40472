"""An engine's own output: shown while it loads, and searched for the reason when it ends."""

import logging
import re
import threading
from functools import partial
from typing import IO

log = logging.getLogger(__name__)

MAX_LINE_CHARACTERS = 4096
MAX_SHOWN_CHARACTERS = 400
COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# vLLM's "(EngineCore pid=1) ERROR 01-31 12:00:00 [core.py:1]", llama.cpp's "0.00.123.456 E".
PREFIX = re.compile(
    r"(?:\(\w+ pid=\d+\) )?(?:([A-Z])[A-Z]+ [\d-]+ [\d:]+ \[\S+\] ?|[\d.]{10,} ([A-Z]) )?"
)
CAUSE = re.compile(r"^[\w.]*(?:Error|Exception): |\berror\b[\w\" -]*: ")


class EngineOutput:
    def __init__(self, engine: str, pipe: IO[str], is_ready: threading.Event):
        self._engine, self._is_ready = engine, is_ready
        self._cause = self._last = ""
        self._reader = threading.Thread(target=self._relay, args=[pipe], name=engine, daemon=True)
        self._reader.start()

    def reason(self) -> str:
        """Return why an engine that has ended could not start: its first error, or last words."""
        self._reader.join(2)
        return self._cause or self._last

    def _relay(self, pipe: IO[str]) -> None:
        with pipe:
            for line in iter(partial(pipe.readline, MAX_LINE_CHARACTERS), ""):
                self._take(COLOUR.sub("", line))

    def _take(self, line: str) -> None:
        prefix = PREFIX.match(line)
        level = prefix and (prefix[1] or prefix[2])
        if not (text := PREFIX.sub("", line, 1).rstrip()[:MAX_SHOWN_CHARACTERS]):
            return
        self._last = text
        if not self._cause and level != "W" and CAUSE.search(text):
            self._cause = text
        if not self._is_ready.is_set():
            log.info("%s: %s", self._engine, text)
        else:  # It writes several lines for each request.
            is_fault = level in ("E", "C") or CAUSE.search(text)
            log.log(logging.WARNING if is_fault else logging.DEBUG, "%s: %s", self._engine, text)
