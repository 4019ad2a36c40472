"""The functions that a request offers, and which of them the model may or must call."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from tokenspool.tasks.pacing import pace
from tokenspool.web.chat.turn.custom_tools import INPUT
from tokenspool.web.chat.turn.formats import dumps
from tokenspool.web.http.request.errors import invalid, quoted
from tokenspool.web.http.request.fields import Strict
from tokenspool.web.http.request.parsing import parse_json
from tokenspool.web.submit.structured import JsonSchema

MAX_TOOLS = 512
Mode = Literal["none", "auto", "required"]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]


class Function(Strict):
    name: Name
    description: str | None = None
    parameters: JsonSchema | None = None
    strict: bool | None = Field(None, description="Enforce the parameters with tool_choice auto.")

    def for_template(self) -> dict[str, Any]:
        parameters = self.parameters or {"type": "object", "properties": {}}
        shown = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": shown}


class CustomFunction(Function):
    """A custom tool, as the model sees it."""

    has_grammar: bool = False  # whether it has a grammar, which is shown but not enforced


class InputGrammar(Strict):
    syntax: Literal["lark", "regex"]
    definition: str


class InputFormat(Strict):
    """A chat completion has the fields of a grammar in `grammar`, and a response has them here."""

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None
    grammar: InputGrammar | None = None


class FreeTextTool(Strict):
    name: Name
    description: str | None = None
    format: InputFormat | None = None

    def as_function(self) -> Function:
        grammar = self.format and (self.format.grammar or self.format)
        rule = ""
        if grammar and grammar.definition:
            rule = f"The {INPUT} must fit this {grammar.syntax} grammar:\n{grammar.definition}"
        text = {"type": "string", "description": "The tool's whole input, as free text."}
        parameters = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
        return CustomFunction.model_construct(
            name=self.name,
            description="\n\n".join(filter(None, (self.description, rule))),
            parameters=parameters | {"additionalProperties": False},
            has_grammar=bool(rule),
        )


class HostedTool(Strict):
    """A tool that its provider runs or has trained its models on, such as web_search."""

    type: Annotated[str, Field(pattern=r"^[a-z0-9_]{1,64}$")]


@dataclass(frozen=True)
class ToolSet:
    offered: list[Function] = field(default_factory=list)
    allowed: list[Function] = field(default_factory=list)
    is_forced: bool = False
    may_call_several: bool = True
    left_out: Sequence[str] = ()  # the types of the hosted tools

    @classmethod
    def of(
        cls,
        offered: list[Function],
        mode: Mode,
        only: list[str] | None,
        several: bool,
        left_out: Sequence[str] = (),
    ) -> "ToolSet":
        if len(offered) > MAX_TOOLS:
            raise invalid("tools", f"tools: there are {len(offered):,}; the limit is {MAX_TOOLS}.")
        names = [each.name for each in offered]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise invalid("tools", f"tools: two are named {quoted(twice)}.")
        for name in only or ():
            if name not in names:
                raise invalid("tool_choice", f"tool_choice: {quoted(name)} is not among the tools.")
        allowed = [each for each in offered if only is None or each.name in only]
        if mode == "required" and not allowed:
            raise invalid("tool_choice", "tool_choice asks for a call, and there are no tools.")
        # A model that sees tools may write a call, so with "none" it sees none.
        if mode == "none":
            return cls()
        return cls(offered, allowed, mode == "required", several, sorted(set(left_out)))

    @property
    def custom(self) -> list[CustomFunction]:
        return [each for each in self.offered if isinstance(each, CustomFunction)]


def in_plainer_words(value: Any) -> Any:
    """Copy tools without the forms that templates fail on. Only the prompt gets the copy.

    Hermes 3's cannot take a list of types, nor gpt-oss's a choice whose default is no string.
    """
    pace()
    if isinstance(value, list):
        return [in_plainer_words(each) for each in value]
    if not isinstance(value, dict):
        return value
    plain = {name: in_plainer_words(each) for name, each in value.items()}
    if isinstance(plain.get("type"), list) and "anyOf" not in plain:
        plain["anyOf"] = [{"type": each} for each in plain.pop("type")]
    is_choice = any(isinstance(plain.get(name), list) for name in ("enum", "oneOf"))
    if is_choice and not isinstance(plain.get("default", ""), str):
        plain["default"] = dumps(value["default"])
    return plain


def past_call(call_id: str, name: str, arguments: str | dict[str, Any] | None) -> dict[str, Any]:
    """Shape an earlier call for a template, with its arguments parsed: the template dumps them."""
    pace()
    try:
        parsed = (
            parse_json(arguments or "{}", "A call's arguments")
            if isinstance(arguments, str)
            else arguments
        )
        parsed = {} if parsed is None else parsed
        dumps(parsed).encode()
    except (ValueError, RecursionError):
        parsed = arguments
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": parsed}}
