"""The grammar of an assistant's turn: its reasoning, then an answer or tool calls."""

import json
import re
from dataclasses import dataclass
from typing import Any

from tokenspool.tasks.grammars.notes import UnquotedString
from tokenspool.web.chat.turn.arguments import (
    alternatives,
    choices_of,
    on_its_own,
    properties_of,
    types_of,
    with_references_to_definitions,
)
from tokenspool.web.chat.turn.formats import AnswerFormat, CallFormat, ReasoningFormat
from tokenspool.web.chat.turn.tools import Function, ToolSet
from tokenspool.web.http.request.errors import ApiError
from tokenspool.web.submit.structured import ANY_OBJECT, checked_grammar, json_rule, unquoted_rule

NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
TERMINALS = {
    "TEXT": "/(?s:.+)/",
    "SPACE": r"/[ \n]{1,4}/",
    "BREAK": r"/\n{1,2}/",
    "KEY": "/[A-Za-z0-9_.-]{1,64}/",
    "INDEX": "/[0-9]{1,3}/",
    "TYPE": "/number|boolean|null|object|array/",
    "PROSE": r"/\s*[^{\s](?s:.*)/",
}
NO_MARKUP = AnswerFormat()
ANY_VALUE = {"type": ["object", "array", "number", "boolean", "null"]}
STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength", "not", "allOf")
# The first tag of a call's opener. Once it is written, the text is a call and not an answer.
FIRST_TAG = re.compile(r"<[^>]*>|\[[^\]]*\]|\w+\[")


@dataclass(frozen=True)
class TurnFormat:
    """How the model is to write this turn."""

    calls: CallFormat
    reasoning: ReasoningFormat | None
    is_thinking: bool  # the prompt has opened the reasoning
    tag_ids: dict[str, int]
    answer: AnswerFormat = NO_MARKUP
    is_answering: bool = False  # the prompt has opened the answer


def binds_calls(tools: ToolSet) -> bool:
    """Tell whether the request restricts calls in a way that only a grammar can enforce."""
    return bool(tools.offered) and (
        tools.is_forced
        or not tools.may_call_several
        or tools.allowed != tools.offered
        or any(each.strict for each in tools.allowed)
    )


def turn_grammar(
    form: TurnFormat,
    tools: ToolSet,
    schema: dict[str, Any] | None,
    param: str,
    guides: bool,
    owner: str,
) -> str:
    """Build the turn's grammar. `param` is the field that `schema` came from.

    With `guides`, arguments are held to their schemas where possible, even if no tool is strict.
    """
    if (
        schema is not None
        and not tools.is_forced
        and (tools.allowed or form.reasoning or form.answer.open)
    ):
        # Check the schema by itself first, so that its faults are blamed on its own field, and so
        # that it can be tried on plain bytes.
        checked_grammar(f"start: {json_rule(schema)}", param, owner)
    param = "tools" if tools.allowed else param
    if guides:
        try:
            return checked_grammar(_Builder(form, tools, binds_all=True).turn(schema), param, owner)
        except ApiError as error:
            if error.code != "invalid_schema":
                raise
    return checked_grammar(_Builder(form, tools, tools.is_forced).turn(schema), param, owner)


class _Builder:
    """Writes Lark. Its methods return a part of a rule, and add the rules which that refers to."""

    def __init__(self, form: TurnFormat, tools: ToolSet, binds_all: bool):
        self._form, self._calls, self._tools, self._binds_all = form, form.calls, tools, binds_all
        self._rules = dict(TERMINALS)
        tags = sorted(form.tag_ids, key=len, reverse=True)
        self._tags = re.compile(f"({'|'.join(map(re.escape, tags)) or '(?!)'})")

    def turn(self, schema: dict[str, Any] | None) -> str:
        tools, answer, is_answering = self._tools, self._form.answer, self._form.is_answering
        header = "" if is_answering else self._text(answer.open)
        opener = self._calls.before + self._calls.call
        trigger = tag[0] if not answer.open and (tag := FIRST_TAG.match(opener)) else ""
        closed = f"({self._text(answer.close)})?" if answer.close else ""
        ways = []
        if tools.allowed:
            self._rules["opened"] = self._all_calls(trigger)
            ways += [] if is_answering else [f"{self._text(trigger)} opened"]
            if answer.open and (gap := answer.close + (self._calls.between or "")):
                is_free = schema is None and not tools.is_forced
                ways.append(f"{header} {self._until(gap) if is_free else self._text(gap)} opened")
        if not tools.is_forced:
            if schema is not None:
                ways.append(f"{header} {self._rule(json_rule(schema))} {closed}")
            elif tools.allowed and trigger:
                ways = [f"TEXT | {self._until(trigger)} opened"]
            elif tools.allowed and self._calls.is_bare:
                ways.append("PROSE")
            else:
                ways.append(f"{header} TEXT {closed}")
        last = f"({self._text(answer.last)})?" if answer.last else ""
        self._rules["start"] = f"{self._thought()} ({' | '.join(ways)}) {last}"
        return "\n".join(f"{name}: {rule}" for name, rule in self._rules.items())

    def _thought(self) -> str:
        if not (reasoning := self._form.reasoning):
            return ""
        rest = self._until(reasoning.close) + ("" if self._form.answer.open else " SPACE?")
        return rest if self._form.is_thinking else f"(BREAK? {self._text(reasoning.open)} {rest})?"

    def _all_calls(self, trigger: str) -> str:
        """Return the rule for the turn's calls, from the end of the `trigger` that begins them."""
        calls = self._calls
        shared = "" if calls.before else trigger
        layout = calls.call.removeprefix(shared)
        call = self._rule(" | ".join(self._call(layout, each) for each in self._tools.allowed))
        more = ""
        if calls.between is not None and self._tools.may_call_several:
            more = f"({self._text(calls.between + shared)} {call})*"
        before, after = self._text(calls.before.removeprefix(trigger)), self._text(calls.after)
        return f"{before} {call} {more} {after}"

    def _call(self, layout: str, function: Function) -> str:
        schema: dict[str, Any] = ANY_OBJECT
        if self._binds_all or function.strict:
            schema = ANY_OBJECT | function.parameters if function.parameters else NO_ARGUMENTS
        head, kind, tail = re.split(r"\$(json|arguments)", layout)
        start = " INDEX ".join(
            self._text(part.replace("$name", function.name)) for part in head.split("$index")
        )
        if kind == "arguments":
            return f"{start} {self._arguments(schema, function)} {self._text(tail)}"
        return f"{start} {self._json(schema, function)} {self._text(tail)}"

    def _arguments(self, schema: dict[str, Any], function: Function) -> str:
        """Return the rule for arguments that are written one by one."""
        separator = self._text(self._calls.separator)
        schema = with_references_to_definitions(schema)
        properties, required = properties_of(schema)
        if not properties and "properties" not in schema:
            one = self._rule(self._argument(None, {}, schema, function))
            return f"({one} ({separator} {one})*)?"
        # Built from the end: `first` is for when no argument has come yet, `rest` for after one.
        first = rest = '""'
        for key in reversed(sorted(properties) if self._calls.sorts_keys else list(properties)):
            one = self._rule(self._argument(key, properties[key], schema, function))
            first = self._rule(f"{one} {rest}" + ("" if key in required else f" | {first}"))
            rest = self._rule(f"({separator} {one}){'' if key in required else '?'} {rest}")
        return first

    def _argument(
        self, key: str | None, schema: Any, root: dict[str, Any], function: Function
    ) -> str:
        """Return the rule for one argument. An unquoted string can be held only to an enum."""
        ways, others = [], []
        start, end = self._around(self._calls.string_argument or self._calls.argument, key)
        for each in alternatives(schema, root):
            types, choices = types_of(each), choices_of(each)
            if choices:
                texts = [
                    json.dumps(choice + end.split("<")[0])
                    for choice in choices
                    if isinstance(choice, str)
                ]
                close = self._text(end[len(end.split("<")[0]) :])
                ways += [f"{start} {text} {close}" for text in texts]
                left = [choice for choice in choices if not isinstance(choice, str)]
                others += [{"enum": left}] if left else []
                continue
            if "string" in types or not types:
                text = self._until(end)
                if key and (keywords := [name for name in STRING_KEYWORDS if name in each]):
                    argument = UnquotedString(key, keywords, text, end, self._tags.split(end)[0])
                    own = on_its_own(schema, root)
                    text = unquoted_rule(own, function.strict, function.name, argument)
                ways.append(f"{start} {text}")
            if left := [kind for kind in types if kind != "string"]:
                others.append(each | {"type": left})
            elif not types:
                others.append(ANY_VALUE | each)
        if others:
            # Splitting a schema into alternatives loses its `allOf` and `oneOf`, so the whole
            # schema is used unless strings had to be taken out of it.
            left_over: Any = {"anyOf": others} if others[1:] else others[0]
            value = on_its_own(left_over if ways else schema, root)
            start, end = self._around(self._calls.argument, key)
            ways.append(f"{start} {self._json(value, function, key)} {self._text(end)}")
        return " | ".join(ways) or '""'

    def _around(self, layout: str, key: str | None) -> tuple[str, str]:
        """Return the rule for what precedes an argument's value, and the text that follows it."""
        before_key, before_value, end = re.split(r"\$key|\$value", layout)
        padding = '"\\n"' if before_value.endswith("\n") else ""
        named = "KEY" if key is None else json.dumps(key)
        after_key = " TYPE ".join(map(self._text, before_value.rstrip().split("$type")))
        return f"{self._text(before_key)} {named} {after_key} {padding}", end

    def _json(self, schema: dict[str, Any], function: Function, key: str | None = None) -> str:
        return self._rule(json_rule(schema, function.strict, function.name, key))

    def _text(self, text: str) -> str:
        """Return the rule for fixed text. Models vary its line breaks, so those are optional."""
        parts = []
        for index, part in enumerate(self._tags.split(text)):
            lines = filter(None, re.split(r"(\n+)", part))
            plain = ["BREAK?" if line[0] == "\n" else json.dumps(line) for line in lines]
            parts += [f"<[{self._form.tag_ids[part]}]>"] if index % 2 else plain
        return " ".join(parts)

    def _until(self, end: str) -> str:
        """Return the rule for any text, and then `end`."""
        lead, *tagged = self._tags.split(end, maxsplit=1)
        if tagged:
            # As a terminal of its own, TEXT would swallow `lead`, so the two are one terminal.
            text = (
                self._rule(f"TEXT? {json.dumps(lead)}", terminal=True) if lead.strip() else "TEXT?"
            )
            return f"{text} {self._text(''.join(tagged))}"
        name = f"until_{len(self._rules)}"
        self._rules[f"{name}[lazy]"] = f"TEXT? {json.dumps(end.strip())}"
        return f"{name} {self._text(end[len(end.rstrip()) :])}"

    def _rule(self, rule: str, terminal: bool = False) -> str:
        name = f"{'PART' if terminal else 'part'}_{len(self._rules)}"
        self._rules[name] = rule
        return name
