import pytest

from tokenspool.commands.server.up import settings


@pytest.mark.parametrize(
    ("cores", "has_gpu", "processes"), [(64, False, 1), (2, True, 1), (8, True, 2), (64, True, 4)]
)
def test_the_api_gets_more_processes_only_from_cores_that_no_engine_needs(
    monkeypatch, cores, has_gpu, processes
):
    monkeypatch.setattr(settings, "count_cores", lambda: cores)
    monkeypatch.setattr(settings, "has_gpu_driver", lambda: has_gpu)
    assert settings.default_api_processes() == processes
