"""A bar with the rate and the time left; where stderr is a log, a line now and then."""

import sys
import time

from tqdm import tqdm

from tokenspool.commands.client.console import tell

SECONDS_PER_LINE = 10


class Progress:
    def __init__(self, total: int, done: int):
        self._total, self._first = total, done
        self._started_at = self._told_at = time.monotonic()
        self._line = ""
        # Rows end in bursts, so the rate is the whole run's.
        self._bar = tqdm(
            total=total,
            initial=done,
            unit="row",
            smoothing=0,
            dynamic_ncols=True,
            disable=not sys.stderr.isatty(),
        )

    def show(self, done: int, failed: int, is_paused: bool) -> None:
        notes = {f"{failed} failed": failed, "paused": is_paused}
        note = ", ".join(text for text, holds in notes.items() if holds)
        if not self._bar.disable:
            self._bar.n = done
            self._bar.set_postfix_str(note)
            return
        now = time.monotonic()
        # A log in a Windows code page would get the bar's blocks as backslash escapes.
        is_narrow = not sys.stderr.encoding.lower().startswith("utf")
        self._line = tqdm.format_meter(
            done,
            self._total,
            now - self._started_at,
            unit="row",
            postfix=note,
            initial=self._first,
            ascii=is_narrow,
        )
        if now - self._told_at > SECONDS_PER_LINE:
            tell(self._line)
            self._told_at, self._line = now, ""

    def close(self) -> None:
        self._bar.close()
        if self._line:
            tell(self._line)
