import pytest

from benchmarks.releases import RELEASES
from benchmarks.rig import ROOT
from tests.tiny_models import save_tiny_model
from tests.upgrade.releases import MixedDeployment, Version, extract


@pytest.fixture(scope="session", params=RELEASES)
def old(request, tmp_path_factory):
    folder = extract(RELEASES[request.param], request.config.cache.mkdir("releases"))
    version = Version(folder, tmp_path_factory.mktemp("old") / "loaded")
    yield version
    version.check_runs_in()


@pytest.fixture(scope="session")
def new(tmp_path_factory):
    version = Version(ROOT, tmp_path_factory.mktemp("new") / "loaded")
    yield version
    version.check_runs_in()


@pytest.fixture
def mixed(redis_program):
    with MixedDeployment() as fresh:
        yield fresh


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """A tiny model whose context is so long that a job can hold a slot until it is cancelled."""
    return save_tiny_model(tmp_path_factory.mktemp("long"), context=65536)
