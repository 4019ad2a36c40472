"""The distribution `tokenspool-client`, by each way of installing it."""

import json
import tomllib

import openpyxl
import pytest

from benchmarks.rig import ROOT
from tests.distributions import (
    LINKED,
    Environment,
    clone_without_symlinks,
    installed_files,
    run,
    source_files,
)
from tests.scripted_worker import say
from tokenspool import __version__
from tokenspool.cli import COMMANDS

MAX_INSTALLED_BYTES = 15_000_000
SERVER_FOLDERS = tuple(f"tokenspool/{name}/" for name in ("commands/server", *LINKED))


@pytest.fixture(scope="module")
def light(repository, tmp_path_factory):
    """Installed from git with its dependencies, as the docs say."""
    environment = Environment(tmp_path_factory.mktemp("light"))
    environment.pip("install", "--compile", f"git+{repository.as_uri()}#subdirectory=client")
    return environment


def check_holds_the_clients_part(environment):
    expected = {name for name in source_files() if not name.startswith(SERVER_FOLDERS)}
    assert installed_files(environment.packages, "tokenspool_client") == expected
    metadata = environment.packages / f"tokenspool_client-{__version__}.dist-info"
    assert "Apache License" in (metadata / "licenses/LICENSE").read_text()


def test_the_client_asks_for_nothing_that_the_whole_product_does_not():
    whole, client = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "client")
    )
    assert set(client["dependencies"]) < set(whole["dependencies"])
    for field in ("requires-python", "scripts", "license"):
        assert client[field] == whole[field]


@pytest.mark.slow
class TestInstalled:
    def test_it_is_under_15_mb_with_its_dependencies_and_bytecode(self, light):
        check_holds_the_clients_part(light)
        files = list(light.packages.rglob("*"))
        assert any(file.suffix == ".pyc" for file in files)
        assert sum(file.stat().st_size for file in files) < MAX_INSTALLED_BYTES

    def test_a_checkout_without_symlinks_gives_the_same(self, environment, repository, tmp_path):
        environment.install_alone(clone_without_symlinks(repository, tmp_path / "clone") / "client")
        check_holds_the_clients_part(environment)

    def test_the_wheel_from_the_sdist_installs_beside_celery_5_4(self, environment, client_wheel):
        environment.pip("install", "--no-compile", "celery[redis]==5.4.*", client_wheel)
        check_holds_the_clients_part(environment)
        script = "import celery, tokenspool.celery; print(celery.__version__)"
        assert run(environment.python, "-P", "-c", script).stdout.startswith("5.4.")

    def test_every_module_imports_with_only_its_dependencies(self, light):
        script = (
            "import importlib, pkgutil, tokenspool\n"
            "for each in pkgutil.walk_packages(tokenspool.__path__, 'tokenspool.'):\n"
            "    if each.name not in ('tokenspool.__main__', 'tokenspool.celery'):\n"
            "        print(importlib.import_module(each.name).__name__)"
        )
        assert "tables.xlsx.workbook" in run(light.python, "-P", "-c", script).stdout

    def test_it_streams_a_job_and_runs_a_batch_in_each_format(self, light, http, tmp_path):
        assert run(light.command, "submit", say("a"), "--url", http.url).stdout == "a"
        (tmp_path / "in.csv").write_text("prompt\nonce\n")
        (tmp_path / "in.jsonl").write_text('{"prompt": "once"}\n')
        book = openpyxl.Workbook()
        for cell in ("prompt", "once"):
            book.active.append([cell])
        book.save(tmp_path / "in.xlsx")
        for kind in ("csv", "jsonl", "xlsx"):
            options = f"in.{kind} --out out.{kind} --max-tokens 2 --json --url {http.url}"
            done = run(light.command, "batch", *options.split(), cwd=tmp_path)
            assert json.loads(done.stdout)["completed"] == 1
        assert ",scripted," in run(light.command, "usage", "--csv", "--url", http.url).stdout

    def test_a_server_command_says_in_one_line_what_to_install(self, light, repository):
        assert run(light.command, "--version").stdout == f"tokenspool {__version__}\n"
        absent = run(light.command, "--help").stdout.partition("is not installed: ")[2]
        names = absent.splitlines()[0].split(", ")
        assert set(names) == COMMANDS.keys() - {
            "submit",
            "stream",
            "status",
            "cancel",
            "delete",
            "jobs",
            "batch",
            "usage",
        }
        for name in names:
            done = run(light.command, name, "--help", check=False)
            assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
            assert f'`pip install "git+{repository.as_uri()}"`' in done.stderr

    def test_both_may_be_installed_and_a_reinstall_mends_the_removal_of_one(
        self, environment, whole_wheel, client_wheel
    ):
        environment.install_alone(whole_wheel)
        environment.install_alone(client_wheel)
        environment.borrow_dependencies()
        assert "--redis-url" in run(environment.command, "worker", "--help").stdout

        # As if the client were of another release.
        package = environment.packages / "tokenspool/__init__.py"
        package.write_text(package.read_text().replace(__version__, "99.0"))
        refusal = run(environment.command, "worker", "--help", check=False).stderr
        assert f"tokenspool-client 99.0 has overwritten part of tokenspool {__version__}" in refusal

        environment.pip("uninstall", "--yes", "tokenspool-client")
        assert not environment.command.exists()
        environment.install_alone("--force-reinstall", whole_wheel)
        assert "--redis-url" in run(environment.command, "worker", "--help").stdout
