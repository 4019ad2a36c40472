import pytest
import trustme

from benchmarks.rig import free_port
from tests.scripted_worker import undisturbed
from tokenspool.errors import StartError
from tokenspool.tasks.redis.address import RedisAddress
from tokenspool.tasks.start import connect


@pytest.mark.parametrize(
    ("url", "kind", "hosts", "path", "db", "password"),
    [
        ("redis://host", "redis", [("host", 6379)], "", 0, None),
        ("valkey://:p%40ss@host:1/3", "redis", [("host", 1)], "", 3, "p@ss"),
        ("rediss://me:pw@[::1]:2?ssl_cert_reqs=none", "rediss", [("::1", 2)], "", 0, "pw"),
        ("unix:///run/a%20b.sock?db=2", "unix", [], "/run/a b.sock", 2, None),
        ("redis+socket://:pw@/r.sock", "unix", [], "/r.sock", 0, "pw"),
        ("sentinel://:pw@a:1,b/main/4", "sentinel", [("a", 1), ("b", 26379)], "main", 4, "pw"),
    ],
)
def test_each_form_is_read(url, kind, hosts, path, db, password):
    address = RedisAddress.parse(url)
    assert (address.kind, list(address.hosts), address.path) == (kind, hosts, path)
    assert (address.options["db"], address.options["password"]) == (db, password)
    assert not password or password not in repr(address)


@pytest.mark.parametrize(
    "url",
    [
        "host:6379",
        "http://:pw@a",
        "redis://:pw@a:x",
        "redis://a/x",
        "sentinel://a",
        "redis://a?x=1",
        "rediss://:pw@a?ssl_cert_reqs=yes",
    ],
)
def test_a_bad_url_is_refused_without_being_shown(url):
    with pytest.raises(StartError, match="--redis-url") as refusal:
        RedisAddress.parse(url)
    assert ":pw@" not in str(refusal.value)


def test_a_job_runs_over_tls_with_a_password_and_a_database(deployment):
    authority, port = trustme.CA(), free_port()
    both, trusted = deployment.folder / "server.pem", deployment.folder / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(both)
    authority.cert_pem.write_to_path(trusted)
    tls = f"--bind 127.0.0.1 --tls-port {port} --tls-cert-file {both} --tls-key-file {both}"
    deployment.redis(*tls.split(), "--tls-auth-clients", "no", "--requirepass", "p@ss")
    url = f"rediss://:p%40ss@127.0.0.1:{port}/3?ssl_cert_reqs=CERT_REQUIRED"
    connect(url.replace("REQUIRED", "NONE"), patience=60).pool.disconnect()
    with pytest.raises(StartError, match="certificate verify failed"):
        connect(url, patience=0)
    deployment.redis_url = f"{url}&ssl_ca_certs={trusted}"
    api, _ = deployment.api(), deployment.scripted_worker()
    http = deployment.client(api).until_ready()
    assert http.run("tls", max_tokens=5)["text"] == undisturbed("tls", 5)
