"""A stop string, from each family's turn through a worker to the parser."""

import pytest

from scripts.round_trip import FUNCTIONS, QUESTION, model_with
from tests.web.chat.turn.families import TEMPLATES
from tokenspool.tasks.jobs.events import Token
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.web.chat.turn.parser import OutputParser
from tokenspool.web.chat.turn.plan import plan_turn
from tokenspool.web.chat.turn.tools import ToolSet
from tokenspool.web.http.request.fields import Sampling
from tokenspool.web.submit.specs import make_spec
from tokenspool.workers.engine.completion import Completion
from tokenspool.workers.engine.text import Vocabulary

THOUGHT, ANSWER = "a final <thin é\n\nstep", "Yes: 1 < 2 é\n\nis the final think"
HARMONY = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
TURNS = {
    "hermes": "\n<think>\n{}\n</think>\n\n{}",
    "qwen-xml": "{}\n</think>\n\n{}",
    "mistral": "[THINK]{}[/THINK]{}",
    "gemma4": "<|channel>thought\n{}\n<channel|>{}",
    "seed": "<seed:think>{}</seed:think>{}",
    "harmony": HARMONY + "<|channel|>final<|message|>{}",
}


def written(name, text, has_tags=True, **fields):
    """Return the text of each kind that a reader gets, and why the job ended."""
    model = model_with(TEMPLATES[name], has_tags=has_tags)
    turn = plan_turn(model, [QUESTION], ToolSet(FUNCTIONS, FUNCTIONS), None, {})
    tokens = model.encode(text, add_special_tokens=False)
    sampling = Sampling(max_tokens=len(tokens), **fields)
    spec = make_spec(model, turn.prompt, sampling, **turn.spec_fields | {"grammar": None})
    completion = Completion(JobSpec.loads(spec.dumps()), Vocabulary(model.tokenizer), [])
    parser, pieces, texts = OutputParser(turn.reading), [], {}
    for token in tokens:
        new, reason = completion.advance(token)
        pieces += parser.push(Token(1, token, new, 0))
        if reason:
            break
    for kind, piece in pieces + parser.finish(completion.held):
        texts[kind] = texts.get(kind, "") + piece
    return texts, reason


@pytest.mark.parametrize("has_tags", [True, False])
@pytest.mark.parametrize("name", TURNS)
def test_a_stop_string_counts_only_in_the_answer(name, has_tags):
    turn = TURNS[name].format(THOUGHT, ANSWER)
    for stop in ("\n", "\n\n", "<", "é", "a", "final", "think", "step", "step\n<", ">", "stepYes"):
        texts, reason = written(name, turn, has_tags, stop=stop)
        assert texts["reasoning"] == THOUGHT, stop
        assert texts["text"].rstrip() == ANSWER.partition(stop)[0].rstrip(), stop
        assert reason == ("stop" if stop in ANSWER else "length"), stop


@pytest.mark.parametrize(
    ("text", "stop", "kept"),
    [
        ("<thin>g", "<t", ""),
        ("\nHello", "\n", ""),
        ("Hi <think>no</think>", "no", "Hi <think>"),
        ("<thi", "h", "<t"),
    ],
)
def test_an_answer_that_only_looked_like_reasoning_is_cut(text, stop, kept):
    assert written("hermes", text, has_tags=False, stop=stop)[0].get("text", "") == kept


def test_endless_space_is_not_waited_for():
    assert written("hermes", "\n" * 2000, stop="\n")[1] == "stop"


def test_reasoning_may_follow_an_answer_and_a_call_keeps_its_tags_in_place():
    note = "<|channel|>commentary<|message|>So<|end|><|start|>assistant"
    call = "<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{}"
    texts, _ = written("harmony", note + HARMONY.format("k.") + call, stop=["k", "Sol", "json!"])
    assert texts == {"text": "So", "reasoning": "k.", "call": "clock", "arguments": "{}"}
    texts, _ = written("mistral", "[TOOL_CALLS]clock[ARGS]{}", stop="clockwork")
    assert texts == {"call": "clock", "arguments": "{}"}


def test_reasoning_is_followed_before_min_tokens_too():
    texts, _ = written("hermes", "<think>a.b.c.</think>d.e", stop=".", min_tokens=3)
    assert texts == {"reasoning": "a.b.c.", "text": "d"}
