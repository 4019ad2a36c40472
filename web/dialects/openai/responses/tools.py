"""A response's tools: functions, custom tools, namespaces of both, and those that are left out."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from tokenspool.web.chat.turn.tools import (
    MAX_TOOLS,
    FreeTextTool,
    Function,
    HostedTool,
    Mode,
    Name,
    ToolSet,
)
from tokenspool.web.http.request.fields import Strict

SEVERAL = Field(max_length=MAX_TOOLS)
OWN_TYPES = ("function", "custom", "namespace")


class FunctionTool(Function):
    type: Literal["function"]

    def as_function(self) -> Function:
        return self


class TypedCustomTool(FreeTextTool):
    type: Literal["custom"]


class Namespace(Strict):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Annotated[
        list[Annotated[FunctionTool | TypedCustomTool, Field(discriminator="type")]], SEVERAL
    ]

    def functions(self) -> Iterator[Function]:
        """Yield its tools under their full names. The first has the namespace's description."""
        about = self.description and f"About {self.name}.*: {self.description}"
        for tool in self.tools:
            function = tool.as_function()
            description, about = "\n\n".join(filter(None, (function.description, about))), ""
            own = {"name": full_name(self.name, tool.name), "description": description}
            yield function.model_copy(update=own)


def _type(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else None
    return str(kind) if kind in OWN_TYPES else "hosted"


Tool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[TypedCustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_type),
]
Tools = Annotated[list[Tool], SEVERAL]


class NamedTool(Strict):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class ToolSubset(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], SEVERAL]


ToolChoice = Mode | NamedTool | ToolSubset


def tool_set_of(tools: Iterable[Tool], choice: ToolChoice, several: bool) -> ToolSet:
    offered: list[Function] = []
    hosted = []
    for tool in tools:
        if isinstance(tool, HostedTool):
            hosted.append(tool.type)
        else:
            offered += tool.functions() if isinstance(tool, Namespace) else [tool.as_function()]
    if isinstance(choice, str):
        return ToolSet.of(offered, choice, None, several, hosted)
    if isinstance(choice, NamedTool):
        choice, several = ToolSubset(type="allowed_tools", mode="required", tools=[choice]), False
    only = [full_name(each.namespace, each.name) for each in choice.tools]
    return ToolSet.of(offered, choice.mode, only, several, hosted)


def shown_tools(tools: Iterable[Tool]) -> list[dict[str, Any]]:
    """List the tools as a response repeats them. Only a function's fields may be null."""
    return [
        tool.model_dump(exclude_none=not isinstance(tool, FunctionTool))
        for tool in tools
        if not isinstance(tool, HostedTool)
    ]


def full_name(namespace: str | None, name: str) -> str:
    """Return the name by which the model knows a tool."""
    return f"{namespace}.{name}" if namespace else name


def namespaces_in(shown: list[dict[str, Any]]) -> dict[str, dict[str, str]]:
    """Map the full name of each tool in a namespace to the fields that name it in a call."""
    return {
        full_name(each["name"], tool["name"]): {"name": tool["name"], "namespace": each["name"]}
        for each in shown
        for tool in each.get("tools", ())
    }
