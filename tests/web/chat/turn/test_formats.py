"""Every format, from a template's own turn to the parser and the grammar."""

import json

import pytest
from llguidance import LLMatcher

from scripts.round_trip import CALLS, FUNCTIONS, QUESTION, main, model_with, read_back, round_trip
from tests.web.chat.turn.families import OBJECT, TEMPLATES, family
from tokenspool.tasks.grammars.notes import GrammarNotes
from tokenspool.tasks.jobs.events import Token
from tokenspool.web.chat.turn.capabilities import capabilities_of
from tokenspool.web.chat.turn.formats import CALL_FORMATS, GENERIC
from tokenspool.web.chat.turn.parser import OutputParser
from tokenspool.web.chat.turn.plan import plan_turn
from tokenspool.web.chat.turn.syntax import call_syntax
from tokenspool.web.chat.turn.tools import Function, ToolSet
from tokenspool.workers.engine.text import Vocabulary

FORMATS = {each.name: each for each in (*CALL_FORMATS, GENERIC)}
AUTO = ToolSet(FUNCTIONS, FUNCTIONS)
THOUGHTS = {
    "harmony": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    "<|channel|>final<|message|>",
    "gemma4": "<|channel>thought\nHm.<channel|>",
    "mistral": "[THINK]Hm.[/THINK]",
    "kimi-k3": "Hm.<|close|>think<|sep|><|open|>response<|sep|>",
    "muse": " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>",
    "inkling": "<|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>",
}
# What must come before a call, since the prompt has opened the reasoning.
STARTS = {
    "qwen-xml": "Hm.</think>",
    "hy3": "Hm.</think:opensource>",
    "k2-horizon": "Hm.</ifm|think>",
    "kimi-k3": THOUGHTS["kimi-k3"] + "Wait.<|close|>response<|sep|>",
}
ANSWER_STARTS = STARTS | THOUGHTS | {"functionary": "all\n"}
PICK = {
    "type": "object",
    "properties": {
        "at": {"$ref": "#/$defs/place"},
        "days": {"type": "integer"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "required": ["at"],
    "$defs": {"place": {"enum": ["Oslo", "1"]}},
}


def ids_of(model, text):
    return model.encode(text, add_special_tokens=False)


def written(name, *calls):
    return FORMATS[name].write([{"name": each, "arguments": given} for each, given in calls])


def fits(model, grammar, text):
    matcher = LLMatcher(Vocabulary(model.tokenizer).for_grammars(), grammar, log_level=0)
    return matcher.consume_tokens(ids_of(model, text)) and matcher.is_accepting()


@pytest.mark.parametrize("has_tags", [True, False])
@pytest.mark.parametrize("name", FORMATS)
def test_a_turn_that_a_template_writes_is_read_back_the_same(name, has_tags):
    thinks = TEMPLATES[name].count("reasoning_content") > 1
    result = round_trip(model_with(TEMPLATES[name], has_tags=has_tags))
    assert result == name + (", with reasoning" if thinks else "")


def test_granite_s_call_is_read_after_the_plain_tag_that_its_3_1_models_write():
    model = model_with(TEMPLATES["granite3"])
    reading = plan_turn(model, [QUESTION], AUTO, None, {}).reading
    text = written("granite3", *CALLS).replace("<|tool_call|>", "<tool_call>")
    assert read_back(model, reading, ids_of(model, text))["calls"] == CALLS
    listing = family(OBJECT, "<tool_call>[", ", ", "]</tool_call>")
    assert capabilities_of(model_with(listing)).calls is None


def test_the_command_counts_a_folder_and_names_what_fails(tmp_path, capsys):
    templates = {"a": TEMPLATES["glm"], "b": "{{ raise_exception('No.') }}"}
    templates["c"] = TEMPLATES["hermes"].replace("think>", "hm>")
    for name, template in templates.items():
        (tmp_path / f"{name}.jinja").write_text(template)
    main(tmp_path)
    *lines, counts = capsys.readouterr().out.splitlines()
    assert [line[:10] for line in lines] == ["a: glm, wi", "b: REFUSED", "c: DIFFERS"]
    assert counts == "differs: 1, own format: 1, refused: 1"


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_a_formats_grammar_allows_text_or_a_valid_call_which_is_read_back(name):
    model = model_with(TEMPLATES[name])
    tools = [Function(name="pick", parameters=PICK, strict=True), Function(name="clock")]
    turn = plan_turn(model, [QUESTION], ToolSet(tools, tools), None, {})
    start = STARTS.get(name, "")
    good = [("pick", {"at": "1", "days": 2, "note": "a <b>\n"}), ("pick", {"at": "Oslo"})]
    good += [("pick", {"at": "Oslo", "note": None}), ("clock", {})]
    turns = [[call] for call in good] + ([] if name in ("llama", "harmony", "generic") else [good])
    for calls in turns:
        text = start + written(name, *calls)
        assert fits(model, turn.grammar, text), text
        assert read_back(model, turn.reading, ids_of(model, text))["calls"] == calls
    bad = [{}, {"at": "Rome"}, {"at": "Oslo", "days": "x"}, {"at": "Oslo", "more": 1}]
    for call in [("sun", {}), *(("pick", arguments) for arguments in bad)]:
        assert not fits(model, turn.grammar, start + written(name, call)), call
    assert fits(model, turn.grammar, ANSWER_STARTS.get(name, "") + "It is <b>sunny</b>.")


def test_an_argument_between_tags_may_refer_to_any_part_of_its_tools_schema():
    properties = {
        "tags": {"anyOf": [{"type": "array", "uniqueItems": True}, {"type": "integer"}]},
        "size": {"$ref": "#/properties/tags/anyOf/1"},
        "more": {"type": "array", "items": {"$ref": "#/properties/tags"}},
        "below": {"type": "array", "items": {"$ref": "#"}},
    }
    model = model_with(TEMPLATES["glm"])
    tools = [Function(name="f", parameters={"properties": properties}, strict=True)]
    grammar = plan_turn(model, [QUESTION], ToolSet(tools, tools, True), None, {}).grammar
    good = {"size": 1, "more": [2, []], "below": [{"size": 3, "below": []}]}
    assert fits(model, grammar, written("glm", ("f", good)))
    for bad in ({"size": "x"}, {"more": ["x"]}, {"below": [[]]}, {"below": [{"size": "x"}]}):
        assert not fits(model, grammar, written("glm", ("f", bad))), bad
    assert GrammarNotes.of(grammar).loosened == ["f#/properties/tags/anyOf/0/uniqueItems"]


def test_an_argument_between_tags_is_held_to_its_unions_and_intersections():
    def shape(required, **properties):
        return {"type": "object", "properties": properties, "required": required}

    number = {"type": "integer"}
    properties = {
        "both": {"allOf": [shape(["a"], a=number), shape(["b"], b=number)]},
        "pet": {"oneOf": [shape([], kind={"const": kind}) for kind in ("cat", "dog")]},
        "maybe": {"anyOf": [{"anyOf": [{"not": {}}, number]}, {"type": "null"}]},
        "code": {"type": "string", "allOf": [{"pattern": "^a"}, {"pattern": "z$"}]},
    }
    model = model_with(TEMPLATES["glm"])
    tools = [Function(name="f", parameters={"properties": properties}, strict=True)]
    grammar = plan_turn(model, [QUESTION], ToolSet(tools, tools, True), None, {}).grammar
    good = {"both": {"a": 1, "b": 2}, "pet": {"kind": "cat"}, "maybe": None, "code": "az"}
    assert fits(model, grammar, written("glm", ("f", good)))
    for bad in ({"both": {"a": 1}}, {"pet": {}}, {"maybe": "x"}):
        assert not fits(model, grammar, written("glm", ("f", bad))), bad
    notes = GrammarNotes.of(grammar)
    assert (notes.loosened, len(notes.checks)) == (["f#/properties/code/allOf"], 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", THOUGHTS)
def test_a_schema_binds_only_the_answer_after_reasoning_in_control_tokens(name):
    model = model_with(TEMPLATES[name])
    turn = plan_turn(model, [QUESTION], ToolSet(), {"type": "integer"}, {})
    assert fits(model, turn.grammar, THOUGHTS[name] + "4")
    assert not fits(model, turn.grammar, THOUGHTS[name] + "Four.")
    found = read_back(model, turn.reading, ids_of(model, THOUGHTS[name] + "4"))
    assert found == {"reasoning": "Hm.", "text": "4", "calls": []}


def test_harmony_is_read_as_the_model_writes_it_with_a_preamble():
    model = model_with(TEMPLATES["harmony"])
    text = (
        THOUGHTS["harmony"].replace("final", "commentary") + "Wait.<|end|><|start|>assistant"
        "<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{}"
    )
    reading = plan_turn(model, [QUESTION], AUTO, None, {}).reading
    found = read_back(model, reading, ids_of(model, text))
    assert found == {"reasoning": "Hm.", "text": "Wait.", "calls": [("clock", {})]}


@pytest.mark.parametrize("name", ["harmony", "gemma4", "mistral"])
def test_a_control_token_that_the_model_only_spells_is_text(name):
    model = model_with(TEMPLATES[name])
    text = THOUGHTS[name] + written(name, ("clock", {}))
    spelled = [number for character in text for number in ids_of(model, character)]
    reading = plan_turn(model, [QUESTION], AUTO, None, {}).reading
    assert read_back(model, reading, spelled) == {"reasoning": "", "text": text, "calls": []}


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_is_cut_off_anywhere_is_whole_or_no_success(name):
    types = {"get-weather": {"code": ["string"], "note": ["string"]}}
    settings = {"calls": call_syntax(FORMATS[name]), "names": [*types], "types": types}
    text, outcomes = ">>>" * (name == "functionary") + written(name, CALLS[0]), set()
    for cut in range(len(text) + 1):
        parser = OutputParser(settings)
        pieces = parser.push(Token(1, 9, text[:cut], 0)) + parser.finish("")
        outcomes.add(reason := parser.finish_reason("stop"))
        if reason == "tool_calls":
            arguments = "".join(text for kind, text in pieces if kind == "arguments")
            assert json.loads(arguments) == CALLS[0][1], text[:cut]
        assert reason != "stop" or "call" not in dict(pieces)
    assert outcomes == {"stop", "length", "tool_calls"}


def test_a_string_between_tags_is_passed_on_before_its_end():
    settings = {"calls": call_syntax(FORMATS["qwen-xml"]), "types": {"f": {"a": ["string"]}}}
    text = '<tool_call>\n<function=f>\n<parameter=a>\n"so\nfar\n'
    pieces = OutputParser(settings).push(Token(1, 9, text, 0))
    assert pieces == [("call", "f"), ("arguments", r'{"a": "\"so\nfar')]


def test_an_answer_that_begins_in_the_prompt_keeps_its_text_and_has_no_markup():
    model = model_with(TEMPLATES["functionary"])
    reading = plan_turn(model, [QUESTION], AUTO, None, {}).reading
    text = "Type\n>>> a\n>>>b\nthere."
    found = read_back(model, reading, ids_of(model, f"all\n{text}>>>clock\n{{}}"))
    assert found == {"reasoning": "", "text": text, "calls": [("clock", {})]}
    assert read_back(model, reading, ids_of(model, "Hi there."))["text"] == "Hi there."


def test_reasoning_is_read_by_the_tag_that_the_prompt_opens():
    model = model_with(
        TEMPLATES["k2-horizon"].replace(":<ifm|think>{% endif", ":<ifm|think_fast>{% endif")
    )
    chat = [QUESTION, {"role": "assistant", "content": "Which?"}, QUESTION]
    reading = plan_turn(model, chat, ToolSet(), None, {}).reading
    for close in ("</ifm|think_fast>", "</ifm|think>"):
        found = read_back(model, reading, ids_of(model, f"Hm.{close}Yes."))
        assert (found["reasoning"], found["text"]) == ("Hm.", "Yes.")
