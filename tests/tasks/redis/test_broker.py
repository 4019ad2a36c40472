import pytest

from tokenspool.tasks.redis.address import RedisAddress
from tokenspool.tasks.redis.broker import (
    TASK,
    Dispatcher,
    celery_url,
    create_celery,
    queue_of,
)


@pytest.mark.parametrize(
    ("ours", "celerys"),
    [
        ("valkey://db", "redis://db:6379/0"),
        ("redis://a%40b:secret@[::1]:7/2", "redis://a%40b:PASSWORD@[::1]:7/2"),
        ("rediss://db?password=secret", "rediss://:PASSWORD@db:6379/0?ssl_cert_reqs=required"),
        ("unix:///run/a%20b", "redis+socket:///run/a%20b"),
        ("unix://:secret@/run/a?db=3", "redis+socket://:PASSWORD@/run/a?virtual_host=3"),
        ("sentinel://a,b:7/main/1", "sentinel://a:26379/1;sentinel://b:7/1"),
    ],
)
def test_an_address_is_spelled_for_celery_without_its_password(ours, celerys):
    assert celery_url(RedisAddress.parse(ours)) == celerys


def test_a_message_reaches_its_worker_s_queue_and_leaves_no_other_key(real_bench, server):
    app, before = create_celery(RedisAddress.parse(server.url)), real_bench.key_names()
    Dispatcher(app).send([("w1", 3)])
    assert set(server.client.keys()) - before - {"clock"} == {"tokenspool:queue:w1"}
    with app.connection_for_read() as connection:
        message = queue_of("w1")(connection.default_channel).get(no_ack=True)
    assert (message.headers["task"], message.decode()[0]) == (TASK, [3])
    app.close()
