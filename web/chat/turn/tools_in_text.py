"""Tools, calls and results as plain text, for a template that has no place for them."""

from itertools import groupby
from typing import Any

from tokenspool.web.chat.turn.formats import CallFormat, dumps

# Without the example, a small model answers each result with the same call again.
OFFER = """You have access to the following tools:
<tools>{tools}</tools>

To call a tool, write {call} and nothing else. Call a tool only when you need it. Once you have \
the results that you need, or if no tool fits, answer in plain text.

Example, with other tools:
User: Who painted the Mona Lisa?
Assistant: Leonardo da Vinci.
User: What does Tom's favorite book cost?
Assistant: {first}
User: favorite_book returned: Emma
Assistant: {second}
User: price returned: $8
Assistant: Tom's favorite book, Emma, costs $8."""
EXAMPLES = {
    "call": {"name": "func_name", "arguments": {"argument": "value"}},
    "first": {"name": "favorite_book", "arguments": {"reader": "Tom"}},
    "second": {"name": "price", "arguments": {"title": "Emma"}},
}
RESULT = "{name} returned: {content}"
# Without this sentence, SmolLM2-1.7B repeats its call 7 times in 10. With it, once in 10.
AFTER_RESULTS = "If that is enough, answer in plain words."


def with_tools_in_text(
    messages: list[dict[str, Any]], tools: list[dict[str, Any]], calls: CallFormat
) -> list[dict[str, Any]]:
    """Describe the tools, and how to call them, in the system message."""
    examples = {name: calls.write([call]) for name, call in EXAMPLES.items()}
    offer = OFFER.format(tools=dumps(tools), **examples)
    first, *others = messages
    if first["role"] != "system":
        return [{"role": "system", "content": offer}, *messages]
    return [first | {"content": f"{first['content']}\n\n{offer}"}, *others]


def with_calls_in_text(
    messages: list[dict[str, Any]], calls: CallFormat, keeps_results: bool
) -> list[dict[str, Any]]:
    """Write earlier calls as the model would, and unless `keeps_results`, results as the user."""
    plain: list[dict[str, Any]] = []
    for role, run in groupby(messages, lambda each: each["role"]):
        if role == "tool" and not keeps_results:
            results = [RESULT.format_map({"name": "The tool"} | each) for each in run]
            plain.append({"role": "user", "content": "\n\n".join([*results, AFTER_RESULTS])})
            continue
        for message in run:
            called = [call["function"] for call in message.get("tool_calls", ())]
            parts = [message["content"], calls.write(called) if called else ""]
            others = {name: value for name, value in message.items() if name != "tool_calls"}
            plain.append(others | {"content": "\n".join(filter(None, parts))})
    return plain
