"""Check a folder of chat templates: is a turn that a template writes read back the same?

    python -m scripts.round_trip FOLDER

For each `*.jinja` file it renders a turn with reasoning and calls, and one with an answer. Each is
fed to the parser token by token. No model is needed: the tokenizer has bytes, and a
special token for each tag of the template.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tokenspool.tasks.jobs.events import Token
from tokenspool.tasks.jobs.view import ParserSettings
from tokenspool.tasks.models.model import Identity, Model, Name
from tokenspool.web.chat.turn.capabilities import capabilities_of
from tokenspool.web.chat.turn.formats import GENERIC
from tokenspool.web.chat.turn.history import shapes
from tokenspool.web.chat.turn.parser import OutputParser
from tokenspool.web.chat.turn.plan import plan_turn
from tokenspool.web.chat.turn.tools import Function, ToolSet, past_call
from tokenspool.web.http.request.errors import ApiError
from tokenspool.web.http.services.models import ServedModel
from tokenspool.workers.engine.text import Detokenizer, Vocabulary

TAG = re.compile(
    r"</?[|\uff5c][\w▁:\"]+[|\uff5c]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|\uff5cDSML\uff5c(?=['\"])"
    r"|</?(?:think|tool_call|arg_key|arg_value)>"
)
PROPERTIES = {
    "code": {"type": "string"},
    "days": {"type": "integer"},
    "note": {"type": "string"},
    "where": {"type": "object", "additionalProperties": True},
}
FUNCTIONS = [
    Function(
        name="get-weather", parameters={"type": "object", "properties": PROPERTIES}, strict=None
    ),
    Function(name="clock", strict=None),
]
ARGUMENTS = {"code": "007", "days": 2, "note": 'Å "b"\n  c < d}', "where": {"k": [1.5, True]}}
CALLS: list[tuple[str, Any]] = [("get-weather", ARGUMENTS), ("clock", {})]
QUESTION = {"role": "user", "content": "How is the weather?"}
THOUGHT, ANSWER = "I should look it up.", "It is sunny."
HY_END = "<\uff5chy_eos:opensource\uff5c>"
VARIABLES = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}


class MismatchError(Exception):
    pass


def model_with(template: str, response_template: Any = None, has_tags: bool = True) -> ServedModel:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer: Any = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tags = sorted(set(TAG.findall(template))) if has_tags else []
    tokenizer.add_special_tokens(["<s>", "</s>", *tags])
    name = Name("m", template, {"bos_token": "<s>", "eos_token": "</s>"}, {}, response_template)
    identity = Identity("", tokenizer.get_vocab_size(), [], tokenizer.to_str())
    return ServedModel("", Model(name, identity), 2**20)


def read_back(model: ServedModel, reading: ParserSettings, ids: list[int]) -> dict[str, Any]:
    """Parse tokens as an API process would, from their entries in a log."""
    parser = OutputParser(json.loads(json.dumps(reading)))
    detokenizer = Detokenizer(Vocabulary(model.tokenizer))
    pieces = [p for each in ids for p in parser.push(Token(1, each, detokenizer.push(each), 0))]
    texts, calls = {"reasoning": "", "text": ""}, []
    for kind, text in pieces + parser.finish(""):
        if kind == "call":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
        else:
            texts[kind] += text
    return {**texts, "calls": [(name, json.loads(arguments)) for name, arguments in calls]}


def round_trip(model: ServedModel) -> str:
    """Return the name of the model's format and what was shown of it, or raise how it differs."""
    capabilities = capabilities_of(model)
    form = capabilities.calls or GENERIC
    calls = CALLS[:1] if form.between is None else CALLS
    past = [past_call(f"{index:09}", *call) for index, call in enumerate(calls)]
    turn = {"role": "assistant", "content": "", "reasoning_content": THOUGHT}
    has_reasoning = _check(model, turn | {"tool_calls": past}, {"text": "", "calls": calls})
    has_reasoning |= _check(model, turn | {"content": ANSWER}, {"text": ANSWER, "calls": []})
    return form.name + (", with reasoning" if has_reasoning else "")


def _check(model: ServedModel, message: dict[str, Any], expected: dict[str, Any]) -> bool:
    """Compare one turn with what is read back, and tell whether the template wrote reasoning."""
    turn = plan_turn(model, [QUESTION], ToolSet(FUNCTIONS, FUNCTIONS), None, VARIABLES)
    prompt = model.tokenizer.decode(turn.prompt, skip_special_tokens=False)
    text = _written(model, message, prompt)
    ids = model.encode(text, add_special_tokens=False)
    found = read_back(model, turn.reading, ids)
    expected = expected | {"reasoning": THOUGHT if THOUGHT in text else ""}
    if found | {"text": found["text"].strip()} != expected:
        raise MismatchError(f"{text!r} was read as {found}")
    return THOUGHT in text


def _written(model: ServedModel, message: dict[str, Any], prompt: str) -> str:
    """Return what the model would have to write after the prompt, for the template's own turn."""
    capabilities = capabilities_of(model)
    offered = [each.for_template() for each in FUNCTIONS]
    is_offered = capabilities.calls and capabilities.shows_tools
    variables: dict[str, Any] = VARIABLES | {"tools": offered if is_offered else None}
    variables["add_generation_prompt"] = False

    def render(last: dict[str, Any]) -> str:
        form = capabilities.calls or GENERIC
        chat = next(shapes([QUESTION, last], capabilities, form, bool(capabilities.calls)))
        whole = capabilities.demands.render(model, chat, "", variables)
        return whole.rpartition(QUESTION["content"])[2]

    text, start = render(message), prompt.rpartition(QUESTION["content"])[2]
    if THOUGHT not in text and "[THINK]" in str(model.name.chat_template):
        # Mistral's templates take reasoning only as a part of the content.
        parts = [
            {"type": "thinking", "thinking": THOUGHT},
            {"type": "text", "text": message["content"]},
        ]
        text = render(message | {"content": parts})
    # What ends the turn is the model's end token, or comes after that.
    head, _, end = render({"role": "assistant", "content": ANSWER}).rpartition(ANSWER)
    if end.count("\n") > 2 and start.startswith(end):
        start = head  # Command R+ ends every chat with an instruction, after its last turn.
    for ending in (end, end.strip(), "<|call|>", "<|tool_response>", "<|eom_id|>", HY_END):
        text = text.rstrip().removesuffix(ending.rstrip())
    reasoning = capabilities.reasoning
    if not reasoning or reasoning.repeats or (opening := reasoning.open.strip()) not in start:
        return _after(start, text)
    # Past turns often lack the reasoning that the prompt opens or closes.
    thought, _, rest = _after(start.partition(opening)[0], text).rpartition(reasoning.close)
    if reasoning.close in start:
        return rest
    return thought.lstrip().removeprefix(opening) + reasoning.close + rest


def _after(start: str, text: str) -> str:
    """Return the text from where it departs from `start`."""
    differing = (i for i, (one, other) in enumerate(zip(start, text, strict=False)) if one != other)
    return text[next(differing, len(start)) :]


def main(folder: Path) -> None:
    counts = Counter[str]()
    for file in sorted(folder.glob("*.jinja")):
        try:
            result = round_trip(model_with(file.read_text("utf-8")))
            counts["generic" if result.startswith("generic") else "own format"] += 1
        except ApiError as error:
            result = f"REFUSED: {error.message}"
            counts["refused"] += 1
        except (MismatchError, ValueError) as error:
            result = f"DIFFERS: {error}"
            counts["differs"] += 1
        print(f"{file.stem}: {result}")
    print(", ".join(f"{kind}: {count}" for kind, count in sorted(counts.items())))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
