import gc
import os
import signal
import sys

import pytest
from hypothesis import settings

from benchmarks import rig
from tests.databases import database, database_url, postgres  # noqa: F401
from tests.deployment import Deployment
from tests.tiny_models import save_tiny_model

# A shell starts a background job with Ctrl-C ignored, and the tests' commands would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Some images forbid bytecode, and then each of the tests' processes compiles the project anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

LONG_GROUPS = (
    *("test_chaos", "test_up", "real_workers", "faults", "test_page"),
    *("test_whole_engine", "test_against_transformers", "test_keys", "upgrade", "test_sweep"),
)


@pytest.fixture(scope="session")
def redis_program():
    return rig.redis_program()


@pytest.fixture
def deployment(redis_program):
    """Nothing runs in it yet."""
    with Deployment() as fresh:
        yield fresh


@pytest.fixture(scope="session")
def shared_deployment(redis_program):
    with Deployment() as shared:
        shared.http = shared.simple(worker=("--concurrency", "32"))
        yield shared


@pytest.fixture
def http(shared_deployment):
    """A client of a scripted worker that tests share. They leave no job unfinished in it."""
    return shared_deployment.http


@pytest.fixture(scope="session")
def seeing_deployment(redis_program):
    """Its scripted model takes images."""
    with Deployment() as shared:
        shared.redis()
        api = shared.api("--image-urls", "127.0.0.1")
        shared.scripted_worker("--vision")
        shared.http = shared.client(api).until_ready()
        yield shared


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_deployment(redis_program, tiny_model):
    with Deployment() as shared:
        shared.redis()
        api = shared.api()
        shared.real_worker(tiny_model, "--name", "tiny")
        shared.http = shared.client(api).until_ready()
        yield shared


@pytest.fixture
def tiny_http(tiny_deployment):
    """A client of a real worker with a tiny float32 model, which tests share."""
    return tiny_deployment.http


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off what the tests import, which stays for good."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group the tests for xdist: by file, but those with a real worker share one import of torch.

    The long groups go first, so that no process is left with one of them at the end.
    """
    groups = {item: _group_of(item) for item in items}
    for item, group in groups.items():
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: [name not in groups[item] for name in LONG_GROUPS])


def _group_of(item):
    if "tiny_deployment" in item.fixturenames or item.get_closest_marker("real_worker"):
        return "real_workers"
    if "families" in item.fixturenames:
        return "families"
    return item.nodeid.partition("::")[0].removeprefix("tests/").removesuffix(".py")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    may_skip = item.get_closest_marker("gpu") or item.get_closest_marker("vllm")
    if report.skipped and os.environ.get("CI") and not may_skip:
        report.outcome = "failed"
        report.longrepr = f"In CI only GPU and vLLM tests may be skipped: {report.longrepr}"
    return report
