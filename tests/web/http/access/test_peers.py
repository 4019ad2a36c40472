"""With no key, only the server's own user and root are served."""

import os
import socket
from http.client import HTTPConnection

import pytest

from tokenspool.web.http.access.peers import user_of

NOBODY = 65534


@pytest.mark.parametrize(
    ("family", "host"), [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")]
)
def test_a_connection_has_its_user_while_it_is_open_and_none_after(family, host):
    with socket.create_server((host, 0), family=family) as server:
        client = socket.create_connection(server.getsockname()[:2])
        with server.accept()[0] as accepted:
            assert user_of(accepted) == os.geteuid()
            client.close()
            assert user_of(accepted) is None


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a socket to another user")
@pytest.mark.parametrize(("options", "status"), [((), 403), (("--allow-no-key",), 200)])
def test_another_user_gets_only_the_probes_unless_all_are_allowed(deployment, options, status):
    deployment.redis()
    address = deployment.api(*options).url.removeprefix("http://")

    def status_for(user, path):
        connection = HTTPConnection(address)
        connection.connect()
        os.fchown(connection.sock.fileno(), user, -1)
        connection.request("GET", path)
        with connection.getresponse() as response:
            connection.close()
            return response.status

    assert [status_for(user, "/v1/jobs") for user in (0, NOBODY)] == [200, status]
    assert status_for(NOBODY, "/health") == 200
