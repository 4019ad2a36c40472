"""A job's fields as options, for `submit` and `batch`."""

import argparse
import json
from typing import Any

from tokenspool.commands.client.decoding import read_text
from tokenspool.errors import StartError
from tokenspool.options import duration, number, whole
from tokenspool.tables.batch.schema import SCHEMA_EXAMPLE, SCHEMA_TYPES, schema_format

MAX_VALUE = 10**9
SCHEMA_KEYWORDS = ("type", "properties", "enum", "const", "anyOf", "oneOf", "allOf", "$ref")
CHAT_FIELDS = ("tools", "tool_choice", "reasoning_effort", "chat_template_kwargs", "truncation")


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form KEY=VALUE")
    return name, value


def json_value(text: str) -> Any:
    try:
        return json.loads(read_text(text[1:]) if text.startswith("@") else text)
    except (StartError, ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it is not JSON or @FILE: {error}") from error


def json_object(text: str) -> dict[str, Any]:
    value = json_value(text)
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("it is not a JSON object")
    return value


def response_format(text: str) -> dict[str, Any]:
    """Parse a response format, or a schema that stands for one."""
    value = json_object(text)
    kind = value.get("type")
    if kind in ("text", "json_object") and "schema" not in value:
        return value
    if kind == "json_schema" and isinstance(value.get("json_schema"), dict):
        # A whole format may hold any schema, even {}, and the server judges that.
        if not isinstance(value["json_schema"].get("schema"), dict):
            _schema_within(value)
        return value
    return schema_format(_schema_within(value))


def schema(text: str) -> dict[str, Any]:
    """Parse a JSON Schema, given as a file's name or in full."""
    is_named = not text.lstrip().startswith(("{", "@"))
    return _schema_within(json_object(f"@{text}" if is_named else text))


def _schema_within(value: dict[str, Any]) -> dict[str, Any]:
    """Return a schema, without the wrappers that OpenAI's routes put around one."""
    for wrapper in ("json_schema", "schema"):
        if isinstance(value.get(wrapper), dict):
            value = value[wrapper]
    kind = value.get("type")
    if isinstance(kind, str) and kind not in SCHEMA_TYPES:
        raise argparse.ArgumentTypeError(f"it has no schema, or its type {kind!r} is not JSON's")
    if not value.keys() & SCHEMA_KEYWORDS:
        raise argparse.ArgumentTypeError(f"it is not a JSON Schema, such as {SCHEMA_EXAMPLE}")
    return value


def _seed(text: str) -> int:
    """Parse a seed as an integer, since a float would round it."""
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None


FIELDS: dict[str, tuple[Any, str, str]] = {
    "max_tokens": (
        whole(1, MAX_VALUE),
        "N",
        "the most tokens to write (default: the context's rest)",
    ),
    "min_tokens": (whole(0, MAX_VALUE), "N", "the fewest tokens to write"),
    "temperature": (number(0, 100), "T", "0 always takes the likeliest token"),
    "top_p": (number(0, 1), "P", "draw from the likeliest tokens that add up to P"),
    "top_k": (whole(-1, MAX_VALUE), "K", "draw from the K likeliest tokens"),
    "min_p": (number(0, 1), "P", "leave out tokens below P times the likeliest"),
    "seed": (_seed, "N", "the same seed gives the same draws"),
    "presence_penalty": (number(-2, 2), "X", "against tokens that were written before"),
    "frequency_penalty": (number(-2, 2), "X", "the same, for each time that they were"),
    "repetition_penalty": (number(0.01, 100), "X", "the same as a factor; 1 is none"),
    "logit_bias": (json_object, "JSON", "token ids and what to add to their logits"),
    "logprobs": (whole(0, 20), "N", "log probabilities with N alternatives, in --json events"),
    "response_format": (response_format, "JSON", "JSON mode or a schema, as JSON or @FILE"),
    "timeout": (duration(0.001, MAX_VALUE), "TIME", "a job fails if it has not ended by then"),
}


def add_fields(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("the job")
    # An option's first name gives its variable. TOKENSPOOL_MODEL is the server's, hence --job-
    # model.
    group.add_argument(
        "--job-model", "--model", dest="model", metavar="NAME", help="if several are served"
    )
    group.add_argument(
        "--job-webhook-url",
        "--webhook-url",
        dest="webhook_url",
        metavar="URL",
        help="told at the end",
    )
    manner = group.add_mutually_exclusive_group()
    manner.add_argument("--system", metavar="TEXT", help="a system message before the prompt")
    manner.add_argument(
        "--raw", action="store_true", help="continue the text, without the chat template"
    )
    for name, (parse, metavar, description) in FIELDS.items():
        flag = f"--{name.replace('_', '-')}"
        group.add_argument(flag, type=parse, metavar=metavar, help=description)
    group.add_argument("--stop", action="append", metavar="TEXT", help="end here; may be repeated")
    group.add_argument("--ignore-eos", action="store_true", help="write on past the model's end")
    group.add_argument(
        "--metadata", action="append", type=pair, metavar="KEY=VALUE", help="may be repeated"
    )
    return group


def given_fields(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the given fields that decide a job's text."""
    values = {name: getattr(arguments, name) for name in ("model", *FIELDS, "stop")}
    values["ignore_eos"] = arguments.ignore_eos or None
    return {name: value for name, value in values.items() if value is not None}


def add_chat_fields(parser: argparse.ArgumentParser) -> None:
    """Add the options for a longer chat: its earlier messages, tools and template."""
    add = parser.add_argument_group("a chat (JSON may be @FILE)").add_argument
    add("--messages", type=_objects, metavar="JSON", help="the chat so far; PROMPT follows it")
    add("--tools", type=_tools, metavar="JSON", help="a list of functions that the model may call")
    add("--tool-choice", type=_choice, metavar="NAME", help="auto, none, required or a function")
    add("--reasoning-effort", metavar="LEVEL", help="such as low or high; none: no thinking")
    add("--chat-template-kwargs", type=json_object, metavar="JSON", help="the template's variables")
    add("--truncation", choices=("auto", "disabled"), help="auto drops the turns that do not fit")


def _objects(text: str) -> list[dict[str, Any]]:
    value = json_value(text)
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise argparse.ArgumentTypeError("it is not a JSON list of objects")
    return value


def _tools(text: str) -> list[dict[str, Any]]:
    """Parse tools, which may be bare functions, without the wrapper of chat completions."""
    return [each if "function" in each else _wrapped(each) for each in _objects(text)]


def _choice(text: str) -> str | dict[str, Any]:
    return text if text in ("auto", "none", "required") else _wrapped({"name": text})


def _wrapped(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": function}
