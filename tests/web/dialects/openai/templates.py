"""Small chat templates with the capabilities of the Hermes, Llama 3 and reasoning families."""

TURNS = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}CALL{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)
OFFER = "{% for tool in tools or [] %}Offered: {{ tool | tojson }}\n{% endfor %}"


def template(call="", opening="", offer=OFFER):
    return offer + TURNS.replace("CALL", call).replace("OPENING", opening)


HERMES = template(
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>",
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
)
LLAMA = template(
    '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}'
)
THINKER = template(opening="<think>\n", offer="")
XML = template(
    "<tool_call>{{ call.function.name }}\n{% for key, value in call.function.arguments.items() %}"
    "<arg_key>{{ key }}</arg_key>\n<arg_value>{{ value if value is string else value | tojson }}"
    "</arg_value>\n{% endfor %}</tool_call>"
)
