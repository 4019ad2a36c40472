"""Tiny models that take images, each made once."""

from functools import cache

import pytest

from tests.tiny_models import save_tiny_vision_model
from tests.workers.engine.vision.rig import Original, SeeingRig


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(lambda family: save_tiny_vision_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def original_of(folder_of):
    return cache(lambda family: Original(folder_of(family)))


@pytest.fixture(scope="session")
def seeing(folder_of):
    load = cache(lambda family, kernels: SeeingRig(folder_of(family), kernels))
    return lambda family, kernels="auto": load(family, kernels)
