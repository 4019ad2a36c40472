from itertools import count

import pytest

from benchmarks.rig import wait_for
from tests.deployment import Deployment
from tests.web.dialects.openai import templates
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.start import connect

NAMES = count()


@pytest.fixture(scope="session")
def families(redis_program):
    """Scripted models named hermes, llama, thinker and xml, after their templates."""
    names = ("hermes", "llama", "thinker", "xml")
    with Deployment() as shared:
        shared.redis()
        api = shared.api()
        for name in names:
            (file := shared.folder / name).write_text(getattr(templates, name.upper()))
            shared.scripted_worker("--name", name, "--template", str(file))
        http = shared.client(api).until_ready()
        wait_for(lambda: len(http.workers()) == len(names))
        yield http


@pytest.fixture(scope="module")
def locked(redis_program):
    """A deployment with an --api-key, whose `admin` sends it and whose `anonymous` does not."""
    with Deployment() as rig:
        options = ("--api-key", "the-admin-key", "--cors-origin", "HTTPS://App.example:443/")
        rig.anonymous = rig.simple(*options, "--log-level", "debug", worker=("--log-level=debug",))
        rig.admin = rig.client(rig.first_api, headers={"Authorization": "Bearer the-admin-key"})
        rig.keys = Keys(connect(rig.redis_url))
        yield rig


@pytest.fixture
def user(locked):
    """It makes a client with a new key."""

    def make(**limits):
        secret, key = locked.keys.create(f"user-{next(NAMES)}", **limits)
        client = locked.client(locked.first_api, headers={"Authorization": f"Bearer {secret}"})
        client.secret, client.key = secret, key
        return client

    return make
