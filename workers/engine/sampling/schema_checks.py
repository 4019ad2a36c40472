"""Checking a job's JSON against the keywords of a strict schema that its grammar leaves out."""

import threading
from typing import Any

from llguidance import LLMatcher

from tokenspool.tasks import confined

VALIDATION = "tokenspool.tasks.grammars.validation"

_children = threading.Semaphore(4)


class SchemaChecks:
    def __init__(self, schemas: dict[str, Any], end_token: int):
        """Check what the grammar captures under each name against the schema of that name."""
        self._schemas = schemas
        self._end_token = end_token
        self._passed: set[tuple[str, bytes]] = set()

    def verdict(self, matcher: LLMatcher, must_end: bool) -> tuple[bool, str]:
        """Tell whether an output that its grammar accepts may end, and why it has failed, if so.

        This waits for a child process.
        """
        ended = matcher.deep_copy()
        ended.consume_token(self._end_token)
        captures = [each for each in ended.get_captures() if each not in self._passed]
        if not (violation := self._violation(captures)):
            self._passed.update(captures)
            return True, ""
        # A number is captured only at the end, and more digits may still mend it.
        is_open = not must_end and ended.get_captures() != matcher.get_captures()
        return False, "" if is_open else violation

    def _violation(self, captures: list[tuple[str, bytes]]) -> str:
        # llguidance writes a special token, such as a string's closing tag, after the byte 0xFF.
        texts = [(name, text.partition(b"\xff")[0].decode()) for name, text in captures]
        pairs = [(self._schemas[name], text) for name, text in texts if name in self._schemas]
        if not pairs:
            return ""
        try:
            with _children:
                violation = confined.call(VALIDATION, pairs)
        except confined.OverLimitError as error:
            return f"the answer could not be checked against its strict schema: {error}"
        return f"the answer breaks its strict schema: {violation}" if violation else ""
