import pytest

from benchmarks.rig import wait_for
from tests.deployment import Deployment
from tests.web.dialects.openai import templates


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
