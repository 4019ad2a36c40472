"""A strict tool's arguments, in a format that writes strings without quotes."""

import pytest
from llguidance import LLMatcher

from tests.tiny_models import byte_level_tokenizer
from tokenspool.tasks.grammars.notes import GrammarNotes
from tokenspool.web.chat.turn.formats import CallFormat
from tokenspool.web.chat.turn.grammar import TurnFormat, turn_grammar
from tokenspool.web.chat.turn.tools import Function, ToolSet
from tokenspool.workers.engine.sampling.schema_checks import SchemaChecks
from tokenspool.workers.engine.text import Vocabulary

CODE = {"anyOf": [{"type": "string", "pattern": "^[A-Z]{3}$"}, {"type": "null"}]}
CALLS = CallFormat("xml", "<call>$name\n$arguments</call>", argument="<key=$key>\n$value\n</key>\n")


@pytest.mark.parametrize("tags", [[], ["</key>"]])
def test_an_unquoted_string_is_named_as_loosened_and_checked(tags):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(tags)
    form = TurnFormat(CALLS, None, False, {tag: tokenizer.token_to_id(tag) for tag in tags})
    function = Function(name="fly", parameters={"properties": {"to": CODE}}, strict=True)
    tools = ToolSet.of([function], "required", None, several=False)
    grammar = turn_grammar(form, tools, None, "tools", guides=False, owner="")
    notes, tokens = GrammarNotes.of(grammar), Vocabulary(tokenizer).for_grammars()
    assert notes.loosened == ["fly#/properties/to/pattern"]

    def violation(value):
        matcher = LLMatcher(tokens, grammar, log_level=0)
        text = CALLS.write([{"name": "fly", "arguments": {"to": value}}])
        assert matcher.consume_tokens(tokenizer.encode(text, add_special_tokens=False).ids)
        return SchemaChecks(notes.checks, tokens.eos_token).verdict(matcher, must_end=True)[1]

    assert violation("OSL") == violation(None) == ""
    assert "breaks its strict schema" in violation("Oslo")
