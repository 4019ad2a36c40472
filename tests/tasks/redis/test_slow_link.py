from contextlib import suppress

import pytest

from benchmarks.link import Link
from benchmarks.rig import wait_for
from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.models.model import Identity, Model, Name, Offer
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.start import connect


@pytest.mark.slow
def test_a_tokenizer_that_takes_longer_than_a_timeout_to_send_is_stored_and_read(deployment):
    model = Model(Name("large"), Identity("1", 9, [], f'{{"a": "{"x" * 14_000_000}"}}'))
    with Link(deployment.folder / "link", deployment.redis().url) as link:
        registry = Registry(connect(link.url))
        link.bytes_per_second = 4_000_000

        def round_trip():
            with suppress(RedisAwayError):  # as a stall of the machine gives
                registry.publish(model, Offer(1000))
                return registry.model(model.queue)

        assert wait_for(round_trip, 90) == model
