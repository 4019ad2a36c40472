import pytest

from tests.web.dialects.openai.clients import client_of


@pytest.fixture
def client(http):
    with client_of(http) as made:
        yield made


@pytest.fixture
def families_client(families):
    with client_of(families) as made:
        yield made
