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
    # One call. Its arguments are a `$json` object, or `$arguments` in the layouts below.
    call: str
    before: str = ""  # all of a turn's calls
    between: str | None = ""  # None where a turn has one call
    after: str = ""
    argument: str = ""  # a `$key` and its `$value` as JSON
    string_argument: str = ""  # the same for a string, which has no quotes or escapes
    separator: str = ""  # between arguments
    sorts_keys: bool = False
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
            else Template(self.argument).substitute(key=key, value=dumps(value))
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
    answer: str = ""  # what must precede an answer
    ignored: str = ""  # a pattern for the markup around an answer
    repeats: bool = False  # whether reasoning may also follow other parts of the turn
    sign: str = ""  # what the template or the tokenizer has; by default `close`


def dumps(value: Any) -> str:
    return "".join(encode_paced(json.JSONEncoder(ensure_ascii=False), value))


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
    CallFormat("granite3", OBJECT, "<|tool_call|>[", ", ", "]", sign=r"<\|tool_call\|>"),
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
)

THINK = ReasoningFormat("<think>", "</think>", sign="think>")
REASONING_FORMATS = (
    ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>",
        ignored=r"<\|end\|>|<\|start\|>assistant"
        r"|<\|channel\|>(?!analysis<)[^<]{0,200}(?:<\|constrain\|>[^<]{0,200})?<\|message\|>",
        repeats=True,
        sign="<|channel|>",
    ),
    ReasoningFormat("<|channel>thought\n", "<channel|>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<seed:think>", "</seed:think>"),
    ReasoningFormat("<mm:think>", "</mm:think>"),
    ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>"),
    ReasoningFormat(
        "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", ignored=r"\[END FINAL RESPONSE\]"
    ),
    # Granite 3
    ReasoningFormat("<think>", "</think>", ignored="</?response>", sign="<response></response>"),
    THINK,
)
