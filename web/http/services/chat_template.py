"""Rendering a model's chat template to the text that transformers would give, without it.

A template comes with a model's files and is not trusted, so it runs in jinja2's sandbox.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, LoopControlExtension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tokenspool.tasks.models.model import Name
from tokenspool.tasks.pacing import encode_paced, pace, paced
from tokenspool.web.http.services.image_marks import ImageTemplate

MAX_CACHED_TEMPLATES = 64
# Where clients put a past turn's reasoning, in the order of preference.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
END_MARK = "TOKENSPOOL_END_OF_FINAL_MESSAGE"


def render_chat(
    name: Name,
    messages: Sequence[Mapping[str, Any]],
    images: ImageTemplate | None = None,
    /,
    *,
    tools: list[dict[str, Any]] | None = None,
    documents: Any = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    **variables: Any,
) -> str:
    """Render a chat, whose contents are text. A template may raise any exception to refuse it."""
    if not messages:
        raise ValueError("The chat has no messages.")
    if documents is not None and not all(isinstance(each, dict) for each in documents):
        raise ValueError("documents must be a list of objects.")
    source = _choose_template(name.chat_template, has_tools=tools is not None)
    context = name.special_tokens | variables
    context |= {"tools": tools, "documents": documents}
    context["add_generation_prompt"] = add_generation_prompt

    def plainly(chat: list[dict[str, Any]]) -> str:
        return _compile(source).render(context, messages=chat)

    render = partial(images.render, plainly) if images else plainly
    chat = [_normalise(message) for message in paced(messages)]
    if not continue_final_message:
        return render(chat)
    if add_generation_prompt:
        raise ValueError("continue_final_message cannot go with add_generation_prompt.")
    return _render_unfinished(render, chat)


def _choose_template(templates: str | dict[str, str] | None, has_tools: bool) -> str:
    if isinstance(templates, str):
        return templates
    named = templates or {}
    name = "tool_use" if has_tools and "tool_use" in named else "default"
    if name not in named:
        raise ValueError(f"The model has no default template, only: {', '.join(sorted(named))}.")
    return named[name]


def _normalise(message: Mapping[str, Any]) -> dict[str, Any]:
    """Drop a message's nulls, and put its reasoning under both names that templates read."""
    kept = {name: value for name, value in message.items() if value is not None}
    for name in REASONING_FIELDS:
        if name in kept:
            return {"thinking": kept[name]} | kept | {"reasoning_content": kept[name]}
    return kept


def _render_unfinished(
    render: Callable[[list[dict[str, Any]]], str], chat: list[dict[str, Any]]
) -> str:
    """Render the chat up to the end of the last message's text, without what closes its turn."""
    content = chat[-1]["content"]
    # Whether the space after the mark survives shows whether the template trims a message.
    text = render([*chat[:-1], chat[-1] | {"content": f"{content}{END_MARK} "}])
    before, mark, after = text.rpartition(END_MARK)
    if not mark or content.strip() not in text:
        raise ValueError("It leaves out the final message, so that cannot be continued.")
    return before if after.startswith(" ") else before.rstrip()


@lru_cache(maxsize=MAX_CACHED_TEMPLATES)
def _compile(source: str) -> Template:
    sandbox = _PacedSandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[LoopControlExtension, _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda format: datetime.now().strftime(format),
        dict=_DictMaker(),
        namespace=_PublicNamespace,
    )
    template = sandbox.from_string(source)
    template.globals = dict(template.globals)  # Each rendering copies them, slowly from a ChainMap.
    return template


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Write JSON as models were trained on it. jinja2's own filter sorts keys and escapes HTML."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return "".join(encode_paced(encoder, value))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class _PacedSandbox(ImmutableSandboxedEnvironment):
    """Lets streams run during a long chat. A template's every loop looks something up."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        pace()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        pace()
        return super().getitem(obj, argument)


class _GenerationTag(Extension):
    """`{% generation %}` marks an assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        # What is set inside the tag stays inside it.
        return nodes.Scope(body, lineno=line)


class _DictMaker:
    """Stands for `dict`, through whose unbound methods a template could alter any mapping."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **named: Any) -> dict[Any, Any]:
        return dict(*pairs, **named)


class _PublicNamespace(Namespace):
    """Refuses names that start with an underscore, since Python may take one for a hook."""

    def __init__(self, /, *pairs: Any, **named: Any):
        Namespace.__init__(self)
        for name, value in dict(*pairs, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"A namespace cannot have the attribute {name!r}.")
        Namespace.__setitem__(self, name, value)
