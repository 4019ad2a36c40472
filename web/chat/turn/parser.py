"""Taking a model's text apart, as it comes, into reasoning, answer and tool calls.

The pieces depend only on the log and the job's stored settings, so every reader finds the same.
"""

from collections.abc import Callable
from typing import Literal

import regex

from tokenspool.tasks.jobs.events import Token
from tokenspool.tasks.jobs.markup import Marks, search
from tokenspool.tasks.jobs.view import ParserSettings
from tokenspool.web.chat.turn.calls import (
    CallReader,
    JsonReader,
    ObjectReader,
    Piece,
    TagsReader,
    WholeReader,
    match_start,
    may_grow,
)
from tokenspool.web.chat.turn.custom_tools import CustomInputs


class OutputParser:
    """Splits one job's tokens into pieces, by the settings that are stored with the job."""

    def __init__(self, settings: ParserSettings):
        self._settings = settings
        self._thinking, self._calls = settings.get("thinking", {}), settings.get("calls", {})
        self._is_bare = self._calls.get("open") == ""
        self._marks = Marks(settings.get("marks", {}))
        is_open = self._thinking.get("is_open", False)
        self._trims = is_open and not self._thinking.get("is_continued")
        first = self._opening if self._thinking else self._answer_start
        # Each state is a method that consumes what it can of `_rest`, and returns whether it has
        # switched to another state.
        self._state: Callable[[], bool] = self._reasoning if is_open else first
        self._rest = self._lead = settings.get("lead", "")
        self._opener = ""
        self._pieces: list[Piece] = []
        self._is_last = self._is_cut_short = False
        self._call: CallReader = ObjectReader(None)
        self.custom = settings.get("custom", [])  # the tools whose arguments are free text
        self._inputs = CustomInputs(self.custom)
        self.reasoning_tokens = self.calls = 0

    def push(self, token: Token) -> list[Piece]:
        was_reasoning = self._state == self._reasoning
        pieces = self._take(self._marks.restore(token.text, token.token_id))
        self.reasoning_tokens += was_reasoning or self._state == self._reasoning
        return pieces

    def finish(self, held: str) -> list[Piece]:
        self._is_last = True
        return self._take(self._marks.restore(held, None))

    def finish_reason(self, logged: str) -> str:
        """Return how the finished turn ended, given the log's reason: stop, length or tool_calls.

        A call that was cut off, by a stop string too, is never shown as a success.
        """
        if self._is_cut_short:
            return "length"
        return "tool_calls" if self.calls and logged == "stop" else logged

    def _take(self, text: str) -> list[Piece]:
        self._rest += text
        while self._state():
            pass
        pieces, self._pieces = self._pieces, []
        return self._inputs.read(pieces, self._is_last) if self.custom else pieces

    def _opening(self) -> bool:
        start = self._rest.lstrip()
        match = match_start(self._thinking["open"], start)
        if match and not match.partial:
            return self._go(self._reasoning, start[match.end() :])
        if (match or not start) and not self._is_last:
            return False
        self._state = self._answer_start
        return True

    def _reasoning(self) -> bool:
        _, match = self._give_until("reasoning", self._thinking["close"])
        return match is not None and self._go(self._answer_start, match.string[match.end() :])

    def _answer_start(self) -> bool:
        if self._is_bare:
            start = self._rest.lstrip("; \t\r\n" if self.calls else None)
            if start.startswith("{"):
                return self._start_call(start, {})
            if not start and (self.calls or not self._is_last):
                return False
        self._state = self._answer
        return True

    def _answer(self) -> bool:
        call = self._calls.get("open", "")
        thought = self._thinking["open"] if self._thinking.get("repeats") else ""
        pattern, match = self._give_until("text", call, thought, self._settings.get("ignored", ""))
        if match is None:
            return False
        after = match.string[match.end() :]
        if pattern == call:
            return self._start_call(after, match.groupdict(""))
        return self._go(self._reasoning if pattern == thought else self._answer, after)

    def _start_call(self, rest: str, captures: dict[str, str]) -> bool:
        calls, name, types = self._calls, captures.get("name", ""), self._settings.get("types", {})
        match calls["body"]:
            case "object":
                self._call = ObjectReader(
                    self._settings.get("names", []) if self._is_bare else None
                )
            case "json":
                self._call = JsonReader(name)
            case "tags":
                self._call = TagsReader(name, calls["arguments"], types)
            case "whole":
                self._call = WholeReader(calls["decoder"], captures, types)
        self._opener, self._rest, self._state = self._rest.removesuffix(rest), rest, self._in_call
        return True

    def _in_call(self) -> bool:
        call = self._call
        pieces, self._rest = call.read(self._rest, self._is_last)
        cleaned = [Piece(kind, self._marks.remove(text)) for kind, text in pieces]
        self._pieces += [piece for piece in cleaned if piece.text or piece.kind == "call"]
        if not (call.is_over or self._is_last):
            return False
        if call.is_named:
            self.calls += 1
            self._is_cut_short = call.in_arguments
            return self._go(self._after_call, "" if call.in_arguments else self._rest)
        self._is_cut_short = not (call.is_over or self._is_bare)
        # It was no call after all, so nothing of it may be lost.
        self._give("text", self._opener + call.seen)
        self._state = self._answer
        return True

    def _after_call(self) -> bool:
        start = self._rest.lstrip()
        another = self._calls.get("next", "")
        for pattern in (another, *self._calls["close"]):
            if not (match := match_start(pattern, start)):
                continue
            if may_grow(match, self._is_last):
                return False
            if pattern == another:
                return self._start_call(start[match.end() :], match.groupdict(""))
            return self._go(self._answer_start, start[match.end() :])
        return bool(start) and self._go(self._answer_start, start)

    def _go(self, state: Callable[[], bool], rest: str) -> bool:
        self._state, self._rest, self._trims, self._lead = state, rest, True, ""
        return True

    def _give_until(
        self, kind: Literal["reasoning", "text"], *patterns: str
    ) -> tuple[str, regex.Match[str] | None]:
        """Emit the text before the first of the patterns, and return which that is and its match.

        The match is None until one has come. Space before a pattern is held back with it.
        """
        text = self._rest
        found = [(each, match) for each in patterns if (match := search(each, text, self._is_last))]
        pattern, first = min(found, key=lambda each: each[1].start()) if found else ("", None)
        end = len(text)
        if first or (any(patterns) and not self._is_last):
            end = len(text[: first.start() if first else end].rstrip())
        self._give(kind, text[:end])
        self._rest = text[end:]
        return pattern, None if first and may_grow(first, self._is_last) else first

    def _give(self, kind: Literal["reasoning", "text"], text: str) -> None:
        if text:
            text, self._lead = self._marks.remove(text).removeprefix(self._lead), ""
        if text := text.lstrip() if self._trims else text:
            self._pieces.append(Piece(kind, text))
            self._trims = False
