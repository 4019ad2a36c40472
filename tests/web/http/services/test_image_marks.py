import pytest

from tests.pictures import TEMPLATE, with_vision
from tests.scripted_worker import scripted_model
from tokenspool.tasks.images.store import ImageFile
from tokenspool.web.chat.turn.plan import plan_turn
from tokenspool.web.chat.turn.tools import ToolSet
from tokenspool.web.http.services.image_marks import mark_of
from tokenspool.web.http.services.models import ServedModel

ONE, TWO = ImageFile("a" * 64, 10, 10, 1), ImageFile("b" * 64, 20, 10, 1)
# As LLaVA's, it shows nothing of a content that is no list, and puts the images first.
IMAGES_FIRST = (
    "{% for m in messages %}{{ m.role }}:"
    "{% for p in m.content | selectattr('type', 'equalto', 'image') %}<image>/{% endfor %}"
    "{% for p in m.content | selectattr('type', 'equalto', 'text') %}{{ p.text }}{% endfor %};"
    "{% endfor %}"
)
ONLY_TEXT = "{% for m in messages %}{{ m.role + ':' + m.content }};{% endfor %}"


@pytest.mark.parametrize(
    ("template", "shown"),
    [
        (TEMPLATE, "user:a(<row><row>)b;assistant:c(<row>);user:d;"),
        (IMAGES_FIRST, "user:<row><row>/ab;assistant:c<row>;user:d;"),
        (ONLY_TEXT, "user:a<row><row>b;assistant:c<row>;user:d;"),
    ],
    ids=["parts", "only parts", "only text"],
)
def test_images_stand_where_the_template_puts_them_or_else_where_they_were(template, shown):
    model = ServedModel("", with_vision(scripted_model(), template), 100)
    contents = [("user", f"a{mark_of(TWO)}b"), ("assistant", f"c{mark_of(ONE)}"), ("user", "d")]
    chat = [{"role": role, "content": content} for role, content in contents]
    turn = plan_turn(model, chat, ToolSet(), None, {})
    assert model.tokenizer.decode(turn.prompt, skip_special_tokens=False) == shown
    assert turn.digests == [TWO.digest, ONE.digest]
