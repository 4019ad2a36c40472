import pytest

from tests.scripted_worker import scripted_model
from tokenspool.web.chat.plan import droppable_turns
from tokenspool.web.chat.request import ChatFields, ChatMessage
from tokenspool.web.http.services.models import ServedModel

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}


def chat(letters):
    return [
        {"role": ROLES[each], "content": f"<{at}> and so on"} for at, each in enumerate(letters)
    ]


@pytest.mark.parametrize(
    ("letters", "turns"),
    [
        ("su", []),
        ("suauau", [[1, 2], [3, 4]]),
        ("auatasu", [[0], [1, 2, 3, 4]]),
        ("suattatat", [[2, 3, 4], [5, 6]]),
        ("uauatat", [[0, 1], [3, 4]]),
        ("at", []),
    ],
)
def test_a_turn_goes_whole_and_the_system_the_task_and_the_last_step_stay(letters, turns):
    assert droppable_turns(chat(letters)) == turns


def test_truncation_drops_the_fewest_turns_that_leave_room_for_the_answer():
    model = ServedModel("queue", scripted_model(), 10_000)
    messages = [ChatMessage(**each) for each in chat("s" + "ua" * 11 + "u")]
    prompts = [
        ChatFields().plan(model, "", [messages[0], *messages[1 + 2 * dropped :]]).prompt
        for dropped in range(12)
    ]
    for dropped, prompt in enumerate(prompts):
        model.context_length = len(prompt) + 7
        plan = ChatFields(truncation="auto").plan(model, "", messages, max_tokens=7)
        assert (plan.dropped_turns, plan.prompt) == (dropped, prompt)
        plan = ChatFields(truncation="auto").plan(model, "", messages, max_tokens=8)
        assert plan.dropped_turns == min(dropped + 1, 11)
        assert ChatFields().plan(model, "", messages, max_tokens=8).prompt == prompts[0]


def test_an_answer_of_open_length_gets_a_quarter_of_the_context():
    model = ServedModel("queue", scripted_model(), 400)
    messages = [ChatMessage(**each) for each in chat("ua" * 30 + "u")]
    assert 250 < len(ChatFields(truncation="auto").plan(model, "", messages).prompt) <= 300
