import gevent
import pytest

from tests.scripted_worker import TOKENIZER, scripted_model
from tests.tiny_models import EOS
from tokenspool.web.http.request.errors import ApiError
from tokenspool.web.http.services import control_tokens, models
from tokenspool.web.http.services.control_tokens import MARK
from tokenspool.web.http.services.models import ServedModel
from tokenspool.web.http.services.turns import current_owner


@pytest.fixture
def model():
    return ServedModel("queue", scripted_model(), 80)


def test_a_text_far_beyond_the_context_is_refused_before_all_is_tokenized(model, monkeypatch):
    monkeypatch.setattr(models, "LONG_CHARACTERS", 50)
    monkeypatch.setattr(models, "MIN_TOKEN_LIMIT", 10)
    fitting = " the" * 70
    assert model.encode(fitting) == TOKENIZER.encode(fitting).ids
    with pytest.raises(ApiError, match="The prompt has over 100 tokens"):
        model.encode(" the" * 5000)


def test_a_key_s_long_text_waits_for_one_of_another_s(model, monkeypatch):
    monkeypatch.setattr(models, "LONG_CHARACTERS", 1000)
    done = []

    def encode(owner):
        current_owner.set(owner)
        model.encode(" the" * 500)
        done.append(owner)

    gevent.joinall([gevent.spawn(encode, owner) for owner in "aaaab"], raise_error=True)
    assert "".join(done) == "abaaa"


@pytest.mark.parametrize("window", [1, 3, 7])
def test_a_control_token_is_marked_wherever_a_window_ends(model, monkeypatch, window):
    monkeypatch.setattr(control_tokens, "WINDOW", window)
    text = "".join("x" * count + EOS for count in range(9))
    assert model.control_tokens.as_text(text) == text.replace(EOS, EOS[0] + MARK + EOS[1:])
