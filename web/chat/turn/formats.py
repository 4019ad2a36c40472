"""How each family of models writes tool calls and reasoning, as data.

A layout is text as the family's chat template writes it, with `$` before each part that varies.
The parser (through syntax.py), the grammar and the calls written into a prompt all come from it.
"""

import json
from dataclasses import dataclass, field
from string import Template
from typing import Any

from tokenspool.tasks.pacing import encode_paced

OBJECT = '{"name": "$name", "arguments": $json}'
NAME = r"(?P<name>[\w.:/-]+)"


@dataclass(frozen=True)
class CallFormat:
    name: str
    # The layout of one call. Its arguments are a `$json` object, or `$arguments` in the layouts
    # below.
    call: str
    before: str = ""  # the text before a turn's first call
    between: str | None = ""  # the text between two calls, or None if a turn has only one
    after: str = ""
    argument: str = ""  # a `$key` and its `$value` as JSON, and perhaps its `$type`
    string_argument: str = ""  # the same for a string, which has no quotes or escapes
    separator: str = ""  # between arguments
    sorts_keys: bool = False
    other_before: str = ""  # what models write in place of `before`, though their template does not
    # A pattern for all that precedes the arguments, where models write more than the one layout.
    opener: str = ""
    # For arguments that can only be read whole: a content parser of a `response_template`.
    decoder: dict[str, Any] = field(default_factory=dict)
    # A pattern in the source or the output of a template whose past calls do not tell its format.
    sign: str = ""

    @property
    def is_bare(self) -> bool:
        """Tell whether nothing marks a call, so that only an answer that is all JSON is one."""
        return not self.before and self.call.startswith("{")

    def write(self, calls: list[dict[str, Any]]) -> str:
        """Write calls, each a `name` and its `arguments`, as the model would."""
        written = [self._write_call(index, call) for index, call in enumerate(calls)]
        return (
            self.before
            + ("\n" if self.between is None else self.between).join(written)
            + self.after
        )

    def _write_call(self, index: int, call: dict[str, Any]) -> str:
        given = call["arguments"]
        arguments = [
            Template(self.string_argument or self.argument).substitute(key=key, value=value)
            if isinstance(value, str)
            else Template(self.argument).substitute(key=key, value=dumps(value), type=_type(value))
            for key, value in (given.items() if isinstance(given, dict) else ())
        ]
        return Template(self.call).substitute(
            name=call["name"],
            json=dumps(given),
            arguments=self.separator.join(arguments),
            index=index,
        )


@dataclass(frozen=True)
class ReasoningFormat:
    open: str
    close: str
    other_close: str = ""  # what models sometimes write in place of `close`
    repeats: bool = False  # whether reasoning may also follow other parts of the turn
    sign: str = ""  # text by which a template or tokenizer shows this format; by default `close`


@dataclass(frozen=True)
class AnswerFormat:
    """The markup around the text of an answer."""

    sign: str = ""  # text by which a template or tokenizer shows this format
    ignored: str = ""  # a pattern for all the markup, which is left out of the answer
    open: str = ""  # what must precede an answer
    close: str = ""  # what follows it, before any calls
    last: str = ""  # what ends the turn, before the end token
    lead: str = ""  # the end of a prompt, which is the start of `open` or of a call


def dumps(value: Any) -> str:
    return "".join(encode_paced(json.JSONEncoder(ensure_ascii=False), value))


def _type(value: Any) -> str:
    names = {bool: "boolean", type(None): "null", dict: "object", list: "array"}
    return names.get(type(value), "number")


def _keys_and_values(name: str, tag: str, after_name: str) -> CallFormat:
    """Make a format like GLM's, whose tags have the family's name in them."""

    def within(part: str, text: str) -> str:
        return f"<{tag.format(part)}>{text}</{tag.format(part)}>"

    before, after = within("tool_calls", "\n\0\n").split("\0")
    argument = f"{within('arg_key', '$key')}\n{within('arg_value', '$value')}\n"
    call = within("tool_call", f"$name{after_name}\n$arguments")
    return CallFormat(name, call, before, "\n", after, argument)


def _deepseek(name: str, call: str, between: str, sign: str = "") -> CallFormat:
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    return CallFormat(
        name, call, "<｜tool▁calls▁begin｜>", between, "<｜tool▁calls▁end｜>", sign=sign
    )


def _dsml(name: str, block: str) -> CallFormat:
    argument = '<｜DSML｜parameter name="$key" string="{}">$value</｜DSML｜parameter>\n'
    return CallFormat(
        name,
        '<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>\n',
        before=f"<｜DSML｜{block}>\n",
        after=f"</｜DSML｜{block}>",
        argument=argument.format("false"),
        string_argument=argument.format("true"),
    )


# For a model with no format of its own. It is the one that SmolLM2 was trained on.
GENERIC = CallFormat("generic", OBJECT, "<tool_call>[", ", ", "]</tool_call>")
HERMES = CallFormat(
    "hermes", f"<tool_call>\n{OBJECT}\n</tool_call>", between="\n", sign=r"<tool_call>\s*\{"
)
LLAMA = CallFormat(
    "llama",
    '{"name": "$name", "parameters": $json}',
    between=None,
    sign=r'"name":\s*(?:"\w+"|function name),\s*"parameters":\s*(?:dictionary|\{"a")',
)
K3_ARGUMENT = '<|open|>argument key="$key" type="{}"<|sep|>$value<|close|>argument<|sep|>'
CALL_FORMATS = (
    HERMES,
    LLAMA,
    CallFormat(
        "qwen-xml",
        "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
        between="\n",
        argument="<parameter=$key>\n$value\n</parameter>\n",
    ),
    CallFormat(
        "glm",
        "<tool_call>$name\n$arguments</tool_call>",
        between="\n",
        argument="<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",
    ),
    CallFormat("mistral-list", OBJECT, "[TOOL_CALLS][", ", ", "]"),
    CallFormat(
        "mistral",
        "[TOOL_CALLS]$name[ARGS]$json",
        opener=rf"\[TOOL_CALLS\]\s*{NAME}\s*(?:\[CALL_ID\]\w*)?\[ARGS\]",
    ),
    CallFormat(
        "gemma4",
        "<|tool_call>call:$name{$arguments}<tool_call|>",
        argument="$key:$value",
        string_argument='$key:<|"|>$value<|"|>',
        separator=",",
        sorts_keys=True,
        decoder={
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        },
    ),
    _deepseek(
        "deepseek-v3",
        "function<｜tool▁sep｜>$name\n```json\n$json\n```",
        "\n",
        "(?s)tool▁sep.*```json",
    ),
    _deepseek("deepseek-v3.1", "$name<｜tool▁sep｜>$json", ""),
    _dsml("deepseek-v3.2", "function_calls"),
    _dsml("deepseek-v4", "tool_calls"),
    CallFormat(
        "granite3",
        OBJECT,
        before="<|tool_call|>[",
        other_before="<tool_call>[",
        between=", ",
        after="]",
        sign=r"<\|tool_call\|>",
    ),
    CallFormat(
        "harmony",
        "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$json",
        between=None,
        # The recipient comes before the channel or after it.
        opener=rf"(?:<\|channel\|>\w+ )?to=functions\.{NAME}(?:<\|channel\|>\w+)?"
        r" ?(?:<\|constrain\|> ?)?\w*<\|message\|>",
    ),
    CallFormat(
        "kimi",
        "<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>$json<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    CallFormat(
        "minimax",
        '<invoke name="$name">\n$arguments</invoke>\n',
        before="<minimax:tool_call>\n",
        after="</minimax:tool_call>",
        argument='<parameter name="$key">$value</parameter>\n',
    ),
    CallFormat(
        "seed",
        "<seed:tool_call>\n<function=$name>\n$arguments</function>\n</seed:tool_call>",
        between="\n",
        argument="<parameter=$key>$value</parameter>\n",
    ),
    CallFormat("nemotron", OBJECT, "<TOOLCALL>[", ", ", "]</TOOLCALL>"),
    CallFormat("firefunction", OBJECT, "functools[", ", ", "]"),
    CallFormat(
        "functionary", "$name\n$json", between=">>>", opener=rf">>>(?!all\b){NAME}\s*(?=\{{)"
    ),
    _keys_and_values("hy3", "{}:opensource", "<tool_sep:opensource>"),
    _keys_and_values("k2-horizon", "ifm|{}", ""),
    CallFormat(
        "kimi-k3",
        '<|open|>call tool="$name" index="$index"<|sep|>$arguments<|close|>call<|sep|>',
        before="<|open|>tools<|sep|>",
        after="<|close|>tools<|sep|>",
        argument=K3_ARGUMENT.format("$type"),
        string_argument=K3_ARGUMENT.format("string"),
    ),
    CallFormat(
        "muse",
        ' to=$name<|message|><atem:function_calls>\n<atem:invoke name="$name">\n$arguments'
        "</atem:invoke>\n</atem:function_calls>",
        between="<|eom|><|start|>assistant",
        argument='<atem:parameter name="$key">$value</atem:parameter>\n',
    ),
    CallFormat(
        "inkling",
        '$name<|content_invoke_tool_json|>{"name":"$name","args":$json}<|end_message|>',
        between="<|message_model|>",
        opener=r"[A-Za-z0-9_.:/-]{0,128}<\|content_invoke_tool_json\|>",
    ),
)

THINK = ReasoningFormat("<think>", "</think>", sign="think>")
REASONING_FORMATS = (
    ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        repeats=True,
        sign="<|channel|>",
    ),
    ReasoningFormat("<|channel>thought\n", "<channel|>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<seed:think>", "</seed:think>"),
    ReasoningFormat("<mm:think>", "</mm:think>"),
    ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>"),
    ReasoningFormat("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    ReasoningFormat("<|open|>think<|sep|>", "<|close|>think<|sep|>", sign="<|open|>think<|sep|>"),
    ReasoningFormat(
        " to=self<|message|>", "<|eom|><|start|>assistant", repeats=True, sign="<atem:"
    ),
    ReasoningFormat(
        "<|content_thinking|>",
        "<|end_message|><|message_model|>",
        repeats=True,
        sign="<|content_thinking|>",
    ),
    ReasoningFormat("<think:opensource>", "</think:opensource>", sign="think:opensource>"),
    # The prompt opens one of these, by the effort.
    *(
        ReasoningFormat(f"<ifm|{tag}>", f"</ifm|{tag}>", "</ifm|think>", sign=f"<ifm|{tag}>")
        for tag in ("think", "think_fast", "think_faster")
    ),
    THINK,
)
ANSWER_FORMATS = (
    AnswerFormat(
        "<|channel|>",
        r"<\|end\|>|<\|start\|>assistant"
        r"|<\|channel\|>(?!analysis<)[^<]{0,200}(?:<\|constrain\|>[^<]{0,200})?<\|message\|>",
        open="<|channel|>final<|message|>",
    ),
    AnswerFormat("[BEGIN FINAL RESPONSE]", r"\[END FINAL RESPONSE\]"),
    AnswerFormat("<response></response>", "</?response>"),  # Granite 3
    AnswerFormat(
        "<|open|>think<|sep|>",
        r"<\|open\|>response<\|sep\|>|<\|close\|>(?:response|message)<\|sep\|>",
        open="<|open|>response<|sep|>",
        close="<|close|>response<|sep|>",
        last="<|close|>message<|sep|>",
    ),
    AnswerFormat(
        "<atem:",
        r"<\|eom\|>|<\|start\|>assistant|to=(?:user|commentary)<\|message\|>",
        open=" to=user<|message|>",
    ),
    AnswerFormat(
        "<|content_thinking|>",
        r"<\|message_model\|>|<\|content_text\|>|<\|end_message\|>",
        open="<|content_text|>",
        close="<|end_message|>",
    ),
    AnswerFormat(">>>all", ">>>all", open="all\n", lead=">>>"),
)
