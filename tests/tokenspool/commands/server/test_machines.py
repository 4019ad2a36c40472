"""`tokenspool machines`."""

import json
import stat

import pytest

from benchmarks.rig import free_port
from tokenspool.cli import main
from tokenspool.commands.server.sharing import invitation, open_share
from tokenspool.errors import StartError
from tokenspool.tasks.sharing.address import JoinAddress, Place
from tokenspool.tasks.sharing.machines import Machines

ANY_PORT = Place("127.0.0.1", 0)


@pytest.fixture
def machines(capsysbinary, tmp_path):
    def run(*arguments):
        status = main(["machines", *arguments, "--data-dir", str(tmp_path)])
        return status, b"".join(capsysbinary.readouterr()).decode()

    return run


def test_each_machine_has_its_own_secret_until_it_is_revoked(machines, tmp_path):
    assert "never been shared" in machines("add", "a")[1]
    said = [machines("add", "a", "--share", "[fd00::5]:7000"), machines("add", "b")]
    a, b = (JoinAddress.parse(text.split("'")[1]) for _, text in said)
    assert (a.place, a.pin, a.secret != b.secret) == (("fd00::5", 7000), b.pin, True)
    assert machines("add", "a") == (
        2,
        "tokenspool: a machine is named a; revoke it, or choose another name\n",
    )
    Machines(tmp_path).note_seen("b")
    rows = [line.split() for line in machines("list")[1].splitlines()[1:]]
    assert [(row[0], row[-1]) for row in rows] == [("a", "never"), ("b", "now")]

    assert [machines("revoke", name)[0] for name in ("a", "a", "../key.pem")] == [0, 2, 2]
    assert [each["name"] for each in json.loads(machines("list", "--json")[1])["data"]] == ["b"]
    assert [Machines(tmp_path).admits(each.name, each.secret) for each in (a, b)] == [False, True]
    assert stat.S_IMODE((tmp_path / "share").stat().st_mode) == 0o700


@pytest.mark.parametrize(
    "wrong", [("../a",), ("a", "--share", "7000"), ("a", "--share", "h:99999")]
)
def test_a_wrong_name_or_place_is_refused(machines, wrong):
    status, said = machines("add", *wrong)
    assert (status, "a name is" in said or "is not HOST:PORT" in said) == (2, True)


def test_no_secret_is_printed_at_a_start_if_a_machine_was_added_before_it(machines, tmp_path):
    machines("add", "a", "--share", "box:7000")
    open_share(ANY_PORT, Machines(tmp_path)).close()
    assert "`tokenspool machines add NAME`" in invitation(Machines(tmp_path), True)


def test_a_later_start_shows_the_secret_only_on_a_terminal(machines, tmp_path, monkeypatch):
    open_share(ANY_PORT._replace(port=free_port()), kept := Machines(tmp_path)).close()
    status, command = machines("show", "default")
    assert (status, command in invitation(kept, True), machines("show", "b")[0]) == (0, True, 2)
    logged = invitation(kept, False)
    assert (kept.address("default").secret in logged, "machines show" in logged) == (False, True)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert command in invitation(kept, False)


def test_a_damaged_key_is_named(machines, tmp_path):
    machines("add", "a", "--share", "box:7000")
    (tmp_path / "share/key.pem").write_text("")
    with pytest.raises(StartError, match=r"key\.pem is damaged"):
        open_share(ANY_PORT, Machines(tmp_path))
