import pytest

from tests.web.dialects.ollama.clients import client_of


@pytest.fixture
def client(http):
    with client_of(http) as made:
        yield made
