"""Reading one tool call from a model's text, as it comes. Its arguments always leave as JSON."""

import json
import re
from abc import ABC, abstractmethod
from typing import Any, Literal, NamedTuple

import regex

from tokenspool.tasks.jobs.markup import search
from tokenspool.tasks.jobs.view import ArgumentSyntax, ArgumentTypes
from tokenspool.web.chat.turn.formats import dumps
from tokenspool.web.chat.turn.values import decode_calls, typed

CALL_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters|args)"\s*:\s*\{'
)
FIRST_KEY = re.compile(r'\{\s*"([^"]*)"')
CALL_KEYS = ("name", "type", "arguments", "parameters", "args")


class Piece(NamedTuple):
    """A part of the output. A `call` is a function's name, and its `arguments` follow it."""

    kind: Literal["reasoning", "text", "call", "arguments"]
    text: str


def match_start(pattern: str, text: str) -> regex.Match[str] | None:
    """Match the pattern at the text's start. The match is `partial` if the text ends within it."""
    return regex.match(pattern, text, regex.DOTALL, partial=True) if pattern else None


def may_grow(match: regex.Match[str], is_last: bool) -> bool:
    """Tell whether more text could change a match: it is partial, or may end within a name."""
    is_at_end = match.end() == len(match.string)
    return match.partial or (is_at_end and not is_last and "name" in match.re.groupindex)


class CallReader(ABC):
    """Takes the text after a call's opener, until it `is_over`."""

    seen = ""  # the text read so far, kept while it may turn out not to be a call
    is_named = False  # whether the call's name has been passed on
    in_arguments = False  # whether more of that call's arguments are to come
    is_over = False

    @abstractmethod
    def read(self, text: str, is_last: bool) -> tuple[list[Piece], str]:
        """Return the pieces in `text`, and the rest of it, which is for later or for another."""

    def _name(self, name: str) -> list[Piece]:
        """Return the piece that begins the call, the first time."""
        if self.is_named:
            return []
        self.is_named = self.in_arguments = True
        return [Piece("call", name)]


class _Braces:
    """Counts the depth of braces in JSON."""

    depth = 0
    _in_string = _escaped = False

    def step(self, character: str) -> int:
        """Take one character, and return by how much it changes the depth."""
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = character == "\\" and not self._escaped
            return 0
        self._in_string = character == '"'
        step = (character == "{") - (character == "}")
        self.depth += step
        return step


class ObjectReader(CallReader):
    """Reads a JSON object with a name and arguments. With `names`, no other name is a call."""

    def __init__(self, names: list[str] | None):
        self._names, self._braces, self._has_nested = names, _Braces(), False

    def read(self, text: str, is_last: bool) -> tuple[list[Piece], str]:
        pieces, arguments, taken, braces = [], "", 0, self._braces
        while taken < len(text) and not self.is_over:
            character = text[taken]
            if not braces.depth and character != "{" and not character.isspace():
                self.is_over = True
                break
            taken += 1
            self.seen += "" if self.is_named else character
            arguments += character if self.in_arguments else ""
            step = braces.step(character)
            if step > 0 and braces.depth == 2 and not self._has_nested:
                self._has_nested = True
                head = CALL_HEAD.fullmatch(self.seen.lstrip())
                if head and (self._names is None or head[1] in self._names):
                    pieces += self._name(head[1])
                    arguments = character
            elif step < 0:
                self.in_arguments &= braces.depth > 1
                self.is_over = not braces.depth
            elif character == '"' and not self.is_named and (key := FIRST_KEY.match(self.seen)):
                self.is_over = key[1] not in CALL_KEYS
        pieces += [Piece("arguments", arguments)] if arguments else []
        if self.is_over and not self.is_named:
            pieces = self._whole_call()
            self.is_named = bool(pieces)
        return pieces, text[taken:]

    def _whole_call(self) -> list[Piece]:
        try:
            call = json.loads(self.seen)
            name = call.get("name")
            arguments = next((call[key] for key in CALL_KEYS[2:] if key in call), None) or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            str(name).encode()  # An escape may spell half a character, which no answer can hold.
        except (ValueError, RecursionError):
            return []
        if not isinstance(name, str) or not isinstance(arguments, dict):
            return []
        pieces = [Piece("call", name), Piece("arguments", json.dumps(arguments))]
        return pieces if self._names is None or name in self._names else []


class JsonReader(CallReader):
    """Reads the JSON arguments of a function that the opener named."""

    def __init__(self, name: str):
        self._function, self._braces = name, _Braces()

    def read(self, text: str, is_last: bool) -> tuple[list[Piece], str]:
        pieces = self._name(self._function)
        if not self._braces.depth and (text := text.lstrip()) and not text.startswith("{"):
            text = "{}" + text
        taken = 0
        while taken < len(text) and self.in_arguments:
            self._braces.step(text[taken])
            self.in_arguments = self._braces.depth > 0
            taken += 1
        self.is_over = not self.in_arguments
        return [*pieces, Piece("arguments", text[:taken])], text[taken:]


class TagsReader(CallReader):
    """Reads arguments that each stand between tags. A string is passed on as it comes."""

    def __init__(self, name: str, layouts: list[ArgumentSyntax], types: ArgumentTypes):
        self._function, self._layouts, self._types = name, layouts, types.get(name, {})
        self._layout: ArgumentSyntax | None = None  # of the argument that is being read
        self._allowed: list[str] = []
        self._value: list[str] = []
        self._lead, self._is_fresh = "{", False

    def read(self, text: str, is_last: bool) -> tuple[list[Piece], str]:
        pieces, written = self._name(self._function), ""
        while not self.is_over:
            layout = self._layout
            more, text = self._read_value(layout, text) if layout else self._read_key(text.lstrip())
            written += more
            if layout is self._layout:
                break
        return [*pieces, Piece("arguments", written)], text

    def _read_key(self, text: str) -> tuple[str, str]:
        found = [
            (each, match) for each in self._layouts if (match := match_start(each["open"], text))
        ]
        if not text or (found and all(match.partial for _, match in found)):
            return "", text
        if not found:
            self.is_over, self.in_arguments = True, False
            return "{}" if self._lead == "{" else "}", text
        layout, match = next(each for each in found if not each[1].partial)
        key, is_typed = match["key"].strip(), len(self._layouts) > 1
        self._allowed = ["string"] * layout["is_string"] if is_typed else self._types.get(key, [])
        self._layout, self._is_fresh = layout, True
        lead, self._lead = self._lead, ", "
        quote = '"' if self._allowed == ["string"] else ""
        return f"{lead}{dumps(key)}: {quote}", text[match.end() :]

    def _read_value(self, layout: ArgumentSyntax, text: str) -> tuple[str, str]:
        padding = "\n" if layout["is_padded"] else ""
        if text and self._is_fresh:
            text, self._is_fresh = text.removeprefix(padding), False
        match = search(layout["close"], text, is_last=False)
        value = text[: match.start() if match else None].removesuffix(padding)
        is_string = self._allowed == ["string"]
        written = dumps(value)[1:-1] if is_string else ""
        self._value += [] if is_string else [value]
        if not match or match.partial:
            return written, text[len(value) :]
        written += '"' if is_string else dumps(typed("".join(self._value), self._allowed))
        self._layout, self._value = None, []
        return written, text[match.end() :]


class WholeReader(CallReader):
    """Waits for the end of calls that only a `response_template`'s content parser can read."""

    def __init__(self, decoder: dict[str, Any], captures: dict[str, str], types: ArgumentTypes):
        self._decoder, self._captures, self._types = decoder, captures, types

    def read(self, text: str, is_last: bool) -> tuple[list[Piece], str]:
        match = search(self._decoder["close"], text, is_last)
        start, end = match.span() if match else (len(text), len(text))
        self.seen += text[:start]
        is_closed = match is not None and not match.partial
        if not (is_closed or is_last):
            return [], text[start:]
        pieces = [
            piece
            for name, arguments in decode_calls(
                self.seen, self._decoder, self._captures, self._types
            )
            for piece in (Piece("call", name), Piece("arguments", arguments))
        ]
        self.seen += text[start:end]
        self.is_named, self.is_over = bool(pieces), is_closed or bool(pieces)
        return pieces, text[end:]
