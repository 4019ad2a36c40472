"""A job that no worker of its model could claim is refused at submit."""

import fakeredis
import pytest

from tests.scripted_worker import scripted_model
from tokenspool.tasks.models.model import Offer
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.redis.client import RedisClient
from tokenspool.web.http.request.errors import ApiError, as_api_error
from tokenspool.web.http.request.fields import Sampling
from tokenspool.web.http.services.models import Models, ServedModel
from tokenspool.web.submit.specs import make_spec

PLAIN, ABLE = Offer(1000, "plain", ("logprobs",)), Offer(100)


def submit(offers, sampling, **more):
    model = ServedModel("queue", scripted_model(), 1000)
    model.offers = offers
    return make_spec(model, [1], Sampling(**sampling), **more)


@pytest.mark.parametrize(
    ("sampling", "more", "param"),
    [
        ({"temperature": 2.5}, {}, "temperature"),
        ({}, {"grammar": "g", "logprobs": 1}, "response_format"),
        ({}, {"prompt_logprobs": True}, "echo"),
    ],
)
def test_a_field_needs_one_offer_that_honours_it(sampling, more, param):
    with pytest.raises(ApiError) as caught:
        submit([PLAIN], sampling, **more)
    assert (caught.value.code, caught.value.param) == ("unsupported_parameter", param)
    assert "scripted, which runs on plain" in caught.value.message
    assert submit([PLAIN, ABLE], sampling, **more).needs


def test_the_offer_that_honours_a_field_must_also_have_the_context():
    assert submit([PLAIN, ABLE], {"max_tokens": 99}, grammar="g")
    with pytest.raises(ApiError) as caught:
        submit([PLAIN, ABLE], {"max_tokens": 100}, grammar="g")
    assert caught.value.code == "context_length_exceeded"


def test_the_refusal_is_put_off_while_another_worker_of_the_model_loads():
    fake = fakeredis.FakeRedis(server=fakeredis.FakeServer(), decode_responses=True, protocol=2)
    registry = Registry(RedisClient(fake.connection_pool))
    registry.publish(scripted_model(), PLAIN)
    models = Models(registry)

    def status_of(**more):
        try:
            make_spec(models.choose(None), [1], Sampling(), **more)
        except Exception as error:
            return as_api_error(error).status
        return 200

    registry.mark_loading("scripted", 600)
    assert (status_of(prompt_logprobs=True), status_of(logprobs=1)) == (503, 200)
    registry.mark_loading("scripted", 0)
    assert status_of(prompt_logprobs=True) == 400
