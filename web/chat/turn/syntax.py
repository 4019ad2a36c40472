"""From a format's layouts to the patterns that the parser follows.

The patterns are stored with a job, so a later change to a format never renumbers its events.
"""

import re

from tokenspool.tasks.jobs.markup import Markup
from tokenspool.tasks.jobs.view import ArgumentSyntax, CallSyntax, ParserSettings, ThinkingSyntax
from tokenspool.web.chat.turn.formats import NAME, CallFormat, ReasoningFormat

PARTS = {
    "$name": NAME,
    "$key": r"(?P<key>[^<>\n]{1,256}?)",
    "$index": r"\d+",
    "$type": "(?:number|boolean|null|object|array)",
}
JSON_OBJECT = re.compile(r'\{"name".*\$json\}')


def thinking_syntax(reasoning: ReasoningFormat, is_open: bool) -> ThinkingSyntax:
    return {
        "open": _pattern(reasoning.open),
        "close": "|".join(map(_pattern, filter(None, (reasoning.close, reasoning.other_close)))),
        "is_open": is_open,
        "repeats": reasoning.repeats,
    }


def call_syntax(calls: CallFormat) -> CallSyntax:
    head, tail = re.split(rf"{JSON_OBJECT.pattern}|\$json|\$arguments", calls.call)
    syntax: CallSyntax = {"body": "object" if JSON_OBJECT.search(calls.call) else "json"}
    if calls.decoder:
        # The braces are a part of what is decoded.
        head, tail = head.removesuffix("{"), tail.removeprefix("}")
        syntax = {"body": "whole", "decoder": calls.decoder | {"close": _pattern(tail)}}
        tail = ""
    elif calls.argument:
        syntax = {"body": "tags", "arguments": [_argument(calls.argument, False)]}
        if calls.string_argument:
            syntax["arguments"].append(_argument(calls.string_argument, True))
    starts = [calls.before, *filter(None, [calls.other_before])]
    syntax["open"] = calls.opener or "|".join(_pattern(each + head) for each in starts)
    if calls.before:
        syntax["next"] = _pattern(tail + (calls.between or "") + head)
    ends = dict.fromkeys(_pattern(end) for end in (tail + calls.after, tail))
    return syntax | {"close": [end for end in ends if end]}


def mentions(described: object, tag: str) -> bool:
    """Tell whether a tag is in any of the layouts or patterns that something holds."""
    return tag in str(described).replace("\\", "")


def _argument(layout: str, is_string: bool) -> ArgumentSyntax:
    head, tail = layout.split("$value")
    return {
        "open": _pattern(head),
        "close": _pattern(tail),
        "is_string": is_string,
        "is_padded": head.endswith("\n"),
    }


def _pattern(layout: str) -> str:
    """Make a pattern for a layout. Models vary its whitespace, so any will do."""
    parts = re.split(r"(\$[a-z]+|\s+)", layout.strip())
    return "".join(
        r"\s*" if part.isspace() else PARTS.get(part) or re.escape(part) for part in parts
    )


def markup_of(settings: ParserSettings) -> Markup:
    """Return what a worker needs of the settings, to find the answer."""
    markup: Markup = {}
    if thinking := settings.get("thinking"):
        markup["thinking"] = thinking
    if "ignored" in settings:
        markup["ignored"] = settings["ignored"]
    if "lead" in settings:
        markup["lead"] = settings["lead"]
    if "marks" in settings:
        markup["marks"] = settings["marks"]
    return markup
