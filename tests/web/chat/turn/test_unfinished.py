import pytest

from scripts.round_trip import QUESTION, model_with, read_back
from tests.web.chat.turn.families import TEMPLATES
from tokenspool.web.chat.turn.plan import plan_turn
from tokenspool.web.chat.turn.tools import ToolSet
from tokenspool.web.dialects.anthropic.request import MessagesRequest

CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
# Like Qwen's, it puts a closed reasoning before every past answer.
CLOSING = (
    "{% for m in messages %}<|role|>"
    "{% if m.role == 'assistant' %}<think>\n\n</think>\n\n{% endif %}"
    "{{ m.content }}{% endfor %}{% if add_generation_prompt %}<|role|>OPENING{% endif %}"
)


def continued(model, turn, text):
    prompt = model.tokenizer.decode(turn.prompt, skip_special_tokens=False)
    found = read_back(model, turn.reading, model.encode(text, add_special_tokens=False))
    return prompt.rpartition("<|role|>")[2], found["reasoning"], found["text"]


@pytest.mark.parametrize("has_tags", [True, False])
@pytest.mark.parametrize("opening", ["", "<think>\n", "<think>\n\n</think>\n\n"])
def test_a_message_that_ends_inside_its_reasoning_goes_on_as_reasoning(opening, has_tags):
    model = model_with(CLOSING.replace("OPENING", opening), has_tags=has_tags)
    last = {"role": "assistant", "content": "<think>\nIt may"}
    turn = plan_turn(model, [QUESTION, last], ToolSet(), None, CONTINUE)
    assert continued(model, turn, " rain.</think>Wet.") == ("<think>\nIt may", " rain.", "Wet.")


def test_a_last_thinking_block_is_continued_in_the_model_s_own_tags():
    model = model_with(TEMPLATES["harmony"])
    last = {"role": "assistant", "content": [{"type": "thinking", "thinking": "It may"}]}
    turn = MessagesRequest.read({"messages": [QUESTION, last]}).plan(model, "")
    text = " rain.<|end|><|start|>assistant<|channel|>final<|message|>Wet."
    prompt = "assistant:<|channel|>analysis<|message|>It may"
    assert continued(model, turn, text) == (prompt, " rain.", "Wet.")


def test_a_message_whose_reasoning_is_over_goes_on_as_the_answer():
    model = model_with(TEMPLATES["qwen-xml"])
    last = {"role": "assistant", "content": "It is", "reasoning_content": "Hm."}
    turn = plan_turn(model, [QUESTION, last], ToolSet(), None, CONTINUE)
    assert continued(model, turn, " wet.")[1:] == ("", " wet.")
