"""The keywords of strings and numbers, cut down to what llguidance can enforce."""

import re
from typing import Any

from tokenspool.tasks.grammars.validation import validator_for
from tokenspool.web.submit.schemas.probe import fault_in_schema

Keywords = dict[str, Any]

LENGTHS = ("minLength", "maxLength")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# llguidance counts in 64 bits. A bound beyond this is moved in to it.
MAX_BOUND = 10**18

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_MINUTE})"
_UUID = "[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"
_EMAIL_LENGTHS = r"[^@]{1,64}@[^.]{1,63}(\.[^.]{1,31}){0,3}(\.[^.]{1,9}){0,3}"
# llguidance lacks these formats, or allows values that parsers refuse, such as 29 February 2023.
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    **{f"uuid{version}": _UUID % version for version in range(1, 9)},
}
# Further patterns that these formats need, beside llguidance's own.
FORMAT_LIMITS = {"email": _EMAIL_LENGTHS}
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_ASSERTIONS = (r"\b", r"\B")


def for_strings(node: Keywords) -> tuple[Keywords, list[str]]:
    """Return the string keywords to enforce, and the names of those that are loosened."""
    kept = {keyword: node[keyword] for keyword in LENGTHS if keyword in node}
    loosened = []
    if (pattern := node.get("pattern")) is not None:
        if _fault("string", {"pattern": pattern}):
            _check_pattern(pattern)
            loosened.append("pattern")
            pattern = without_lookarounds(pattern)
        if not (loosened and _fault("string", {"pattern": pattern})):
            kept["pattern"] = pattern
    # On other types, a format such as int64 or double says nothing that JSON shows.
    if isinstance(name := node.get("format"), str) and "string" in types_of(node):
        formatted: Keywords = {} if name in FORMAT_PATTERNS else {"format": name}
        if own := (FORMAT_PATTERNS | FORMAT_LIMITS).get(name):
            formatted["allOf"] = [{"pattern": f"^{own}$"}]
        if _fault("string", kept | formatted):
            loosened.append("format")
        else:
            kept |= formatted
    return kept, loosened


def for_numbers(node: Keywords) -> tuple[Keywords, list[str]]:
    """Return the number keywords to enforce, and the names of those that are loosened."""
    kept = {keyword: _within_reach(keyword, node[keyword]) for keyword in BOUNDS if keyword in node}
    kept |= {"multipleOf": node["multipleOf"]} if "multipleOf" in node else {}
    kind = "number" if "number" in types_of(node) else "integer"
    loosened = []
    for keywords in (["multipleOf"], BOUNDS):
        fault = _fault(kind, kept) if kept else ""
        if not fault or "Unsatisfiable" in fault or "Expected" in fault:
            break  # A fault of the schema itself is reported for the whole.
        loosened += [keyword for keyword in keywords if kept.pop(keyword, None) is not None]
    return kept, loosened


def types_of(node: Keywords) -> set[str]:
    named = node.get("type", ["null", "boolean", "number", "string", "array", "object"])
    return {str(each) for each in named} if isinstance(named, list) else {str(named)}


def without_lookarounds(pattern: str) -> str:
    """Drop a pattern's assertions. What is left matches all that it did, and more."""
    kept, depth = [], 0
    for part in _PATTERN_PART.findall(pattern):
        if depth:
            depth += part.startswith("(") - (part == ")")
        elif part.startswith("(?"):
            depth = 1
        elif part not in _ASSERTIONS:
            kept.append(part)
    return "".join(kept)


def _within_reach(keyword: str, bound: Any) -> Any:
    if not isinstance(bound, int | float) or isinstance(bound, bool):
        return bound
    return min(bound, MAX_BOUND) if keyword.lower().endswith("maximum") else max(bound, -MAX_BOUND)


def _check_pattern(pattern: Any) -> None:
    try:
        validator_for({"pattern": pattern})
    except ValueError:
        raise ValueError(_fault("string", {"pattern": pattern})) from None


def _fault(kind: str, keywords: Keywords) -> str:
    return fault_in_schema({"type": kind, **keywords})
