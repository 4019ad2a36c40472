"""Our renderer against transformers' apply_chat_template, which is what templates are made for."""

import copy
import json
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from jinja2 import TemplateError
from jinja2.sandbox import SecurityError
from transformers import PreTrainedTokenizerFast

from benchmarks.rig import ROOT
from tests.scripted_worker import TOKENIZER, scripted_model
from tests.tiny_models import CHAT_TEMPLATE
from tests.web.dialects.openai import templates
from tokenspool.tasks.config.settings import DEFAULT_MODEL
from tokenspool.web.chat.turn.capabilities import HISTORY, PROBE
from tokenspool.web.http.services.chat_template import render_chat

REFUSED = None
NAME = scripted_model().name
NAME = replace(NAME, special_tokens=NAME.special_tokens | {"image_token": "<image>"})

SYSTEM = {"role": "system", "content": "Be <brief> & 'kind', café."}
USER = {"role": "user", "content": " Hello\n"}
SAID = {"role": "assistant", "content": "Once upon "}
TOOLS = [{"type": "function", "function": PROBE | {"description": "<é> & 'so'"}}]
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
CHATS = [
    ([USER], {}),
    ([SYSTEM, USER, SAID, USER], {}),
    ([USER, SAID], {"add_generation_prompt": False}),
    ([USER, SAID], CONTINUE),
    ([USER, SAID | {"content": ""}], CONTINUE),
    ([USER, SAID], {"continue_final_message": True}),
    ([SYSTEM, USER], {"tools": TOOLS}),
    ([USER], {"tools": []}),
    (HISTORY, {"tools": TOOLS}),
    ([USER], {"enable_thinking": False, "reasoning_effort": "low", "bos_token": "own", "name": 1}),
    ([USER], {"documents": [{"title": "A", "text": "b"}]}),
    ([USER], {"documents": ["text"]}),
    ([USER, SAID | {"reasoning": "a", "name": None}, USER], {}),
    ([USER, SAID | {"reasoning": "a", "thinking": "b"}, USER], {}),
    ([USER, SAID | {"reasoning_content": "a", "thinking": "b"}, USER], {}),
    ([], {}),
]
EACH = "{% for m in messages %}BODY{% endfor %}"
TEMPLATES = {
    "tiny": CHAT_TEMPLATE,
    **{name: getattr(templates, name) for name in ("HERMES", "LLAMA", "THINKER", "XML")},
    "named": {"default": CHAT_TEMPLATE, "tool_use": templates.HERMES, "rag": "unused"},
    "named, with no default": {"tool_use": templates.HERMES},
    "variables": "{{ [bos_token, eos_token, image_token, pad_token is defined, tools, documents,"
    " add_generation_prompt, reasoning_effort, name] }}{{ messages[-1].content }}",
    "whole messages": EACH.replace(
        "BODY", "{{ m | items | rejectattr(0, 'eq', 'content') | list }}{{ m.content }}"
    ),
    "tojson's options": "{{ messages[0] | tojson(indent=2, sort_keys=true) }}"
    "{{ messages[0] | tojson(true, separators=(',', ':')) }}{{ messages[-1].content }}",
    "trimming": EACH.replace("BODY", "[{{ m.content | trim }}]"),
    "leaving out the assistant": EACH.replace("BODY", "{{ m.content if m.role == 'user' }}"),
    "lines of blocks": "  {% for m in messages %}\n  {{ m.content }}\n  {% endfor %}\nend\n",
    "loop controls": EACH.replace(
        "BODY",
        "{% if m.role == 'system' %}{% continue %}{% endif %}{{ m.content }}"
        "{% if m.role == 'assistant' %}{% break %}{% endif %}",
    ),
    "generation": EACH.replace(
        "BODY",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ loop.index }}{{ m.content }}"
        "{% endgeneration %}{{ x }}",
    ),
    "raise_exception": "{{ raise_exception('no') if tools }}{{ messages[-1].content }}",
    "strftime_now": "{{ strftime_now('%Y%m%d%H%M') | length }}{{ messages[-1].content }}",
    "dict and namespace": "{% set n = namespace({'a': 1}, b=2) %}{% set n.a = n.a + n.b %}"
    "{{ n.a }}{{ dict([('a', 1)], b=2) }}{{ dict.fromkeys('ab') }}{{ messages[-1].content }}",
}


@cache
def reference():
    return PreTrainedTokenizerFast(tokenizer_object=TOKENIZER, **NAME.special_tokens)


def theirs(template, messages, **options):
    reference().chat_template = template
    options = {"add_generation_prompt": True, "tokenize": False} | options
    return reference().apply_chat_template(messages, **options)


def ours(template, messages, **options):
    return render_chat(replace(NAME, chat_template=template), messages, **options)


def outcomes(render, template):
    def outcome(messages, options):
        try:
            return render(template, messages, **options)
        except (TemplateError, TypeError, ValueError):
            return REFUSED

    return [outcome(*chat) for chat in CHATS]


def check_same(template):
    chats, expected = copy.deepcopy(CHATS), outcomes(theirs, template)
    assert any(expected)
    assert outcomes(ours, template) == expected
    assert chats == CHATS


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_renders_and_refuses_as_in_transformers(name):
    check_same(TEMPLATES[name])


def test_the_default_models_template_renders_as_in_transformers():
    try:
        config = hf_hub_download(DEFAULT_MODEL, "tokenizer_config.json")
    except OSError as error:
        pytest.skip(f"{DEFAULT_MODEL} could not be downloaded: {error}")
    check_same(json.loads(Path(config).read_bytes())["chat_template"])


def test_a_template_that_refuses_a_chat_says_why_in_its_own_words():
    with pytest.raises(TemplateError, match=r"^Roles must alternate$"):
        ours("{{ raise_exception('Roles must alternate') }}", [USER])


@pytest.mark.parametrize(
    "statement",
    [
        "{{ messages.append(1) }}",
        "{{ messages.__class__.__name__ }}",
        "{{ namespace(_a=1) }}",
        "{% set n = namespace() %}{% set n._a = 1 %}",
    ],
)
def test_a_template_can_neither_alter_its_input_nor_use_private_names(statement):
    with pytest.raises(SecurityError):
        ours(statement, [USER])


def test_the_api_renders_a_chat_without_importing_transformers():
    program = """
import sys
import tokenspool.cli, tokenspool.commands.server.api, tokenspool.web.server, tokenspool.web.app
from tokenizers import Tokenizer, models
from tokenspool.tasks.models.model import Identity, Model, Name
from tokenspool.web.http.services.models import ServedModel

identity = Identity("1", 8, [], Tokenizer(models.BPE()).to_str())
served = ServedModel("queue", Model(Name("m", "{{ messages[0].a }}"), identity), 8)
print(served.render([{"a": "b"}]), *{"transformers", "torch"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT).split() == [b"b"]
