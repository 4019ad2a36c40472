import json
import os
import re
import stat
import subprocess
from itertools import chain

import pytest

from benchmarks.rig import TOKENSPOOL, clean_environment
from tests.deployment import Http
from tokenspool.cli import main


@pytest.fixture
def command(capsys, monkeypatch):
    """It runs `tokenspool`, and gives its status, its output and its errors."""
    for name in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(name)

    def run(*arguments):
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run


def refusal(*arguments):
    done = subprocess.run(
        [*TOKENSPOOL, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=60,
        env=clean_environment(),
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    return done.stderr


def test_keys_are_created_listed_and_revoked(deployment, command):
    where = ("--redis-url", deployment.redis().url)
    limits = ("--max-jobs", 5, "--highest-priority", "low")
    status, secret, said = command("keys", "create", "Zoë B", *limits, *where)
    assert "keys create me --admin" in said
    assert (status, bool(re.fullmatch(r"tsp_[0-9a-f]{48}\n", secret))) == (0, True)
    assert "revoke it" in command("keys", "create", "Zoë B", *where)[2]
    table = command("keys", "list", *where)[1]
    assert re.search(r"key_\w+ +Zoë B +user +\S+ +5 +low +0 +0 +0 +- +0 +all +-\n", table)

    for _ in range(2):
        assert command("keys", "revoke", "Zoë B", *where)[0] == 0
    again = json.loads(command("keys", "create", "Zoë B", "--admin", "--json", *where)[1])
    listed = command("keys", "list", "--json", *where)[1]
    old, new = json.loads(listed)["data"]
    assert old["revoked_at"]
    assert (new["id"], new["admin"], new["revoked_at"]) == (again["id"], True, None)
    assert secret.strip() not in table + listed
    assert again["key"] not in listed


def test_a_key_is_updated_and_each_limit_is_lifted_again(deployment, command):
    where = ("--redis-url", deployment.redis().url, "--json")
    made = json.loads(command("keys", "create", "ann", "--max-jobs", 5, *where)[1])
    given = {"--tokens-per-day": "2e6", "--models": "a, b", "--expires": "2099-01-01"}
    given |= {"--max-storage": "1kB", "--highest-priority": "low"}
    _, shown, said = command("keys", "update", "ann", "--admin", *chain(*given.items()), *where)
    expected = {"tokens_per_day": 2_000_000, "models": ["a", "b"], "expires_at": 4070908800}
    assert json.loads(shown).items() >= (expected | {"max_jobs": 5, "admin": True}).items()
    assert "from now on" in said
    lifting = [f"{flag}=none" for flag in given]
    shown = command("keys", "update", "ann", "--no-admin", *lifting, *where)[1]
    assert json.loads(shown) | {"key": made["key"]} == made


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["keys", "create", "a\nb"], "printable"),
        (["keys", "create", "a", "--max-jobs", "-1"], "from 0"),
        (["keys", "create", "a", "--expires", "2020-01-01"], "next 100 years"),
        (["keys", "list"], "set --data-dir or --redis-url"),
        (["up", "--api-key", "two words"], "no space"),
        (["up", "--cors-origin", "https://a.example/path"], "not an origin"),
        (["up", "--allowed-host", "https://a.example"], "not a host name"),
    ],
)
def test_bad_options_are_refused_with_their_cause(command, tmp_path, arguments, cause):
    status, _, errors = command(*arguments, "--data-dir", tmp_path / "none")
    assert (status, cause in errors, "two words" in errors) == (2, True, False)


def test_with_no_key_neither_up_nor_api_listens_beyond_loopback(deployment, tmp_path):
    beyond = ("--host", "0.0.0.0", "--port", 0)
    assert "--allow-no-key" in refusal("up", *beyond, "--data-dir", tmp_path, "--model", "./none")
    assert "--allow-no-key" in refusal(
        "api", *beyond, "--redis-url", deployment.redis("--appendfsync", "always").url
    )


@pytest.mark.slow
def test_up_takes_keys_made_before_and_while_it_runs(deployment, command, tmp_path, tiny_model):
    # Too long for a socket's path, so its Redis is elsewhere.
    where = ("--data-dir", str(tmp_path / ("long" * 25)))
    early = command("keys", "create", "early", *where)[1].strip()
    options = ("--host", "0.0.0.0", "--port", "0", "--model", str(tiny_model), "--threads", "1")
    up = deployment.run(*TOKENSPOOL, "up", *where, *options, "--devices", "cpu")
    url, curl = up.says(r"ready at (\S+)\. [^\n]*\n\n  (curl .*)\n").groups()
    late = command("keys", "create", "late", *where)[1].strip()
    for secret in (early, late):
        environment = os.environ | {"TOKENSPOOL_API_KEY": secret, "no_proxy": "*"}
        subprocess.run(f"{curl} --fail --silent", shell=True, env=environment, check=True)
        assert secret not in up.output
    listed = json.loads(command("keys", "list", "--json", *where)[1])["data"]
    assert [key["usage"]["jobs"] for key in listed] == [1, 1]
    with Http(url) as anonymous:
        assert anonymous.get("/v1/jobs").status_code == 401
    assert stat.S_IMODE(os.stat(f"{where[1]}/redis").st_mode) == 0o700
    assert up.terminate() == 0
