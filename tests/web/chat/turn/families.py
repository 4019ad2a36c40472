"""A small chat template for each family, which writes its turns as the family's own does."""

NAME, JSON = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
OBJECT = f'{{"name": "{NAME}", "arguments": {JSON}}}'
VALUE = "{{ value if value is string else value | tojson }}"
THINK = "<think>\nTHOUGHT\n</think>\n\n"
GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k in v %}{{ k }}:{{ show(v[k]) }}{{ "," if not loop.last }}{% endfor %}}'
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def each_argument(layout):
    return f"{{% for key, value in call.function.arguments.items() %}}{layout}{{% endfor %}}"


def family(call, before="", between="", after="", thought="", answer="", opening="", head=""):
    thought = thought.replace("THOUGHT", "{{ m.reasoning_content }}")
    return head + (
        "{% for tool in tools or [] %}Offered: {{ tool | tojson }}\n{% endfor %}"
        "{% for m in messages %}<|role|>{{ m.role }}:"
        f"{{% if m.reasoning_content %}}{thought}{{% endif %}}"
        f"{{% if m.content %}}{{% if m.role == 'assistant' %}}{answer}{{% endif %}}"
        "{{ m.content }}{% endif %}"
        f"{{% if m.tool_calls %}}{before}{{% for call in m.tool_calls %}}{call}"
        f"{{{{ {between!r} if not loop.last }}}}{{% endfor %}}{after}{{% endif %}}<|done|>"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<|role|>assistant:{opening}{{% endif %}}"
    )


def deepseek(call):
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    return family(call, "<｜tool▁calls▁begin｜>", "", "<｜tool▁calls▁end｜>", THINK)


def dsml(block):
    argument = 'name="{{ key }}" string="{{ (value is string) | tojson }}"'
    arguments = each_argument(f"<｜DSML｜parameter {argument}>{VALUE}</｜DSML｜parameter>\n")
    call = f'<｜DSML｜invoke name="{NAME}">\n{arguments}</｜DSML｜invoke>\n'
    head = "{% set token = '｜DSML｜' %}"
    return family(call, f"<｜DSML｜{block}>\n", "", f"</｜DSML｜{block}>", THINK, head=head)


def function(tag, padding):
    arguments = each_argument(f"<parameter={{{{ key }}}}>{padding}{VALUE}{padding}</parameter>\n")
    return f"<{tag}>\n<function={NAME}>\n{arguments}</function>\n</{tag}>"


TEMPLATES = {
    "generic": family("", thought=THINK),
    "hermes": family(f"<tool_call>\n{OBJECT}\n</tool_call>", between="\n", thought=THINK),
    "llama": family(OBJECT.replace('"arguments"', '"parameters"')),
    "qwen-xml": family(function("tool_call", "\n"), "", "\n", thought=THINK, opening="<think>\n"),
    "glm": family(
        f"<tool_call>{NAME}"
        + each_argument(f"<arg_key>{{{{ key }}}}</arg_key><arg_value>{VALUE}</arg_value>")
        + "</tool_call>",
        thought=THINK,
    ),
    "mistral-list": family(OBJECT[:-1] + ', "id": "{{ call.id }}"}', "[TOOL_CALLS][", ", ", "]"),
    "mistral": family(
        f"[TOOL_CALLS]{NAME}[CALL_ID]{{{{ call.id }}}}[ARGS]{JSON}",
        thought="[THINK]THOUGHT[/THINK]",
    ),
    "gemma4": family(
        f"<|tool_call>call:{NAME}{{{{ show(call.function.arguments) }}}}<tool_call|>",
        thought="<|channel>thought\nTHOUGHT\n<channel|>",
        head=GEMMA_VALUE,
    ),
    "deepseek-v3": deepseek(f"function<｜tool▁sep｜>{NAME}\n```json\n{JSON}\n```"),
    "deepseek-v3.1": deepseek(f"{NAME}<｜tool▁sep｜>{JSON}"),
    "deepseek-v3.2": dsml("function_calls"),
    "deepseek-v4": dsml("tool_calls"),
    "granite3": family("", head="Call with <|tool_call|> and a list."),
    "harmony": family(
        f" to=functions.{NAME}<|channel|>commentary json<|message|>{JSON}",
        thought="<|channel|>analysis<|message|>THOUGHT<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>",
        head="{# <|constrain|> #}",
    ),
    "kimi": family(
        f"<|tool_call_begin|>functions.{NAME}:{{{{ loop.index0 }}}}"
        f"<|tool_call_argument_begin|>{JSON}<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "minimax": family(
        f'<invoke name="{NAME}">\n'
        + each_argument(f'<parameter name="{{{{ key }}}}">{VALUE}</parameter>\n')
        + "</invoke>\n",
        before="<minimax:tool_call>\n",
        after="</minimax:tool_call>",
    ),
    "seed": family(function("seed:tool_call", ""), thought="<seed:think>THOUGHT</seed:think>"),
    "nemotron": family(OBJECT, "<TOOLCALL>[", ", ", "]</TOOLCALL>"),
}


def keys_and_values(tag, after_name, **more):
    def within(part, text):
        return f"<{tag.format(part)}>{text}</{tag.format(part)}>"

    arguments = each_argument(f"{within('arg_key', '{{ key }}')}\n{within('arg_value', VALUE)}\n")
    before, after = within("tool_calls", "\n \n").split(" ")
    call, opening = (
        within("tool_call", f"{NAME}{after_name}\n{arguments}"),
        f"<{tag.format('think')}>",
    )
    return family(call, before, "\n", after, within("think", "THOUGHT"), opening=opening, **more)


K3_TYPE = "{{ 'string' if value is string else 'number' if value is number else 'object' }}"
TEMPLATES |= {
    "firefunction": family(OBJECT, "functools[", ", ", "]", head="{{ functions + datetime }}"),
    "functionary": family(f">>>{NAME}\n{JSON}", answer=">>>all\n", opening=">>>"),
    "hy3": keys_and_values("{}:opensource", "<tool_sep:opensource>"),
    "k2-horizon": keys_and_values(
        "ifm|{}",
        "",
        head="{% for m in messages if m.role == 'assistant' and m.reasoning_content is undefined %}"
        "{{ raise_exception('No reasoning.') }}{% endfor %}{# <ifm|think_fast> #}",
    ),
    "kimi-k3": family(
        f'<|open|>call tool="{NAME}" index="{{{{ loop.index }}}}"<|sep|>'
        + each_argument(
            f'<|open|>argument key="{{{{ key }}}}" type="{K3_TYPE}"<|sep|>{VALUE}'
            "<|close|>argument<|sep|>"
        )
        + "<|close|>call<|sep|>",
        before="<|open|>response<|sep|><|close|>response<|sep|><|open|>tools<|sep|>",
        after="<|close|>tools<|sep|>",
        thought="<|open|>think<|sep|>THOUGHT<|close|>think<|sep|>",
        answer="<|open|>response<|sep|>",
        opening="<|open|>think<|sep|>",
    ),
    "muse": family(
        f' to={NAME}<|message|><atem:function_calls>\n<atem:invoke name="{NAME}">\n'
        + each_argument(f'<atem:parameter name="{{{{ key }}}}">{VALUE}</atem:parameter>\n')
        + "</atem:invoke>\n</atem:function_calls>",
        between="<|eom|><|start|>assistant",
        thought=" to=self<|message|>THOUGHT<|eom|><|start|>assistant",
        answer=" to=user<|message|>",
    ),
    "inkling": family(
        f'{NAME}<|content_invoke_tool_json|>{{"name":"{NAME}","args":{JSON}}}<|end_message|>',
        between="<|message_model|>",
        thought="<|content_thinking|>THOUGHT<|end_message|><|message_model|>",
        answer="<|content_text|>",
    ),
}
