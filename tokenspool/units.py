"""Times, sizes and counts as people write them: `30d`, `1h30m`, `2GB`, `80GiB`."""

import math
import re
import time
from contextlib import suppress
from datetime import UTC, datetime

DAY = 86_400
SECONDS = {"w": 7 * DAY, "d": DAY, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
MAX_CHARACTERS = 40
# A plain number from here on is a Unix time, and a smaller one is seconds from now.
FIRST_UNIX_TIME = 10**9
CENTURY = 36_525 * DAY
_TIME_PART = re.compile(r"(\d+(?:\.\d+)?|\.\d+) ?(ms|[wdhms]) ?")
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(b|ib|i|)|b?)")


def parse_seconds(text: str) -> float:
    """Parse a time into seconds, which is also what a plain number is. NaN if it is no time."""
    try:
        return float(text)
    except ValueError:
        text = text.strip()
    # Capitals are refused, since 1M may be meant as a month.
    if len(text) > MAX_CHARACTERS or _TIME_PART.sub("", text) or not text:
        return math.nan
    return sum(float(amount) * SECONDS[unit] for amount, unit in _TIME_PART.findall(text))


def parse_end(text: str) -> float:
    """Parse a moment to come into a Unix time: `30d` from now, or an ISO date or time, in UTC."""
    now, end = time.time(), parse_seconds(text)
    end += now if end < FIRST_UNIX_TIME else 0
    with suppress(ValueError):
        if math.isnan(end) or re.fullmatch(r"20[0-9]{6}", text):
            moment = datetime.fromisoformat(text)
            end = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if not now < end < now + CENTURY:
        raise ValueError(
            "an end is within the next 100 years, such as 30d, 2030-06-01 or 2030-06-01T18:00+02:00"
        )
    return round(end, 3)


def parse_bytes(text: str) -> int | None:
    """Parse a size into bytes. GB counts in thousands; GiB or a bare G in 1024s, as in Docker."""
    if len(text) > MAX_CHARACTERS or not (found := _SIZE.fullmatch(text.strip().lower())):
        return None
    power = "kmgt".index(found[2]) + 1 if found[2] else 0
    return round(float(found[1]) * (1000.0 if found[3] == "b" else 1024.0) ** power)


def show_seconds(seconds: float) -> str:
    """Write a time in the largest unit that divides it, so that it reads back the same."""
    for unit in "dhm":
        if seconds and seconds % SECONDS[unit] == 0:
            return f"{seconds / SECONDS[unit]:.12g}{unit}"
    return f"{seconds:.12g}s"


def show_moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"


def show_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def show_bytes(size: float) -> str:
    """Write a size to three digits, in thousands."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g}{unit}"
        size /= 1000
    return f"{size:.3g}TB" if size < 999.5 else f"{size:.0f}TB"
