import pytest

from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import ServingSettings
from tokenspool.tasks.redis.client import ACL
from tokenspool.tasks.start import connect_to_serve


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        (("--appendonly", "no"), "set appendonly yes"),
        (("--maxmemory-policy", "volatile-lru"), "set maxmemory-policy noeviction"),
        (("--user", "default", "on", "nopass", *ACL.split(), "-info"), r"give the user \+info"),
    ],
)
def test_a_redis_that_may_lose_jobs_is_refused_unless_that_is_allowed(deployment, options, cure):
    url = deployment.redis(*options).url
    with pytest.raises(StartError, match=f"{cure}.*--allow-data-loss"):
        connect_to_serve(ServingSettings(url))
    connect_to_serve(ServingSettings(url, allow_data_loss=True)).pool.disconnect()


@pytest.mark.parametrize("syncs", ["everysec", "always"])
def test_a_redis_that_answers_before_it_syncs_is_named(deployment, caplog, syncs):
    url = deployment.redis("--appendfsync", syncs).url
    connect_to_serve(ServingSettings(url)).pool.disconnect()
    assert ("set appendfsync always" in caplog.text) == (syncs == "everysec")
