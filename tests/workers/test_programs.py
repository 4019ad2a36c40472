"""Installing from a conda channel of the test's own, whose one package is a script."""

import functools
import hashlib
import io
import json
import logging
import os
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from benchmarks.rig import is_alive, wait_for
from tokenspool.commands.server.up.engine import install_engine
from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers import programs
from tokenspool.workers.outside.engines.llama_server import VERSION, LlamaServerLauncher

SETTINGS = WorkerSettings(engine="llama-server", device="cpu", name="m")
RECORD = {"name": "llama.cpp", "version": VERSION, "build": "cpu_0", "build_number": 0} | {
    "subdir": "noarch",
    "depends": [],
}


def write_channel(folder):
    files = {"info/index.json": json.dumps(RECORD), "info/files": "bin/llama-server\n"}
    (folder / "noarch").mkdir(parents=True)
    with tarfile.open(
        package := folder / f"noarch/llama.cpp-{VERSION}-cpu_0.tar.bz2", "w:bz2"
    ) as tar:
        for name, text in (files | {"bin/llama-server": "#!/bin/sh\necho served\n"}).items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(text), 0o755
            tar.addfile(entry, io.BytesIO(text.encode()))
    content = package.read_bytes()
    record = RECORD | {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    (folder / "noarch/repodata.json").write_text(json.dumps({"packages": {package.name: record}}))


@pytest.fixture
def channel(tmp_path, monkeypatch):
    """Its server. That notes each download, and holds it until `may_send` is set."""

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path.endswith("cpu_0.tar.bz2"):
                server.downloads += 1
                server.may_send.wait(60)
            super().do_GET()

    write_channel(tmp_path / "conda-forge")
    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path))
    server.downloads, server.may_send = 0, threading.Event()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(os, "get_exec_path", lambda *_: [])
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    yield server
    server.may_send.set()
    server.shutdown()
    server.server_close()


def test_two_workers_at_once_download_a_program_once_and_say_its_size(channel, caplog):
    caplog.set_level(logging.INFO)
    with ThreadPoolExecutor(2) as pool:
        both = [pool.submit(install_engine, SETTINGS) for _ in range(2)]
        wait_for(lambda: "Waiting for another process" in caplog.text)
        channel.may_send.set()
        assert [each.result() for each in both] == [None, None]
    assert channel.downloads == 1
    assert caplog.text.count(f"Downloading llama.cpp {VERSION} and what it needs: ") == 1
    assert subprocess.check_output([LlamaServerLauncher.find("cpu")]) == b"served\n"


def test_an_install_that_is_cut_off_ends_with_its_worker_and_is_done_again(channel):
    code = f"from {programs.__name__} import install; install('llama.cpp')"
    with subprocess.Popen([sys.executable, "-c", code]) as worker:
        wait_for(lambda: channel.downloads)
        family = psutil.Process(worker.pid).children()
        worker.kill()
    wait_for(lambda: not any(map(is_alive, family)), what="the installer's end")
    (partial := programs.programs_folder() / f"llama.cpp-{VERSION}/bin").mkdir(0o777, True, True)
    (partial / "llama-server").touch(0o755)
    assert not LlamaServerLauncher.find("cpu")
    channel.may_send.set()
    install_engine(SETTINGS)
    assert subprocess.check_output([LlamaServerLauncher.find("cpu")]) == b"served\n"


def test_an_install_that_stalls_is_ended(channel, monkeypatch):
    monkeypatch.setattr(programs, "MAX_INSTALL_SECONDS", 0.1)
    with pytest.raises(StartError, match=r"took over 0.1 s"):
        install_engine(SETTINGS)


@pytest.mark.parametrize(("engine", "how"), [("vllm", "pip install"), ("llama-server", "brew")])
def test_with_no_channel_the_error_says_what_to_install(channel, tmp_path, engine, how):
    (tmp_path / "conda-forge/noarch/repodata.json").unlink()
    with pytest.raises(StartError, match=f"m needs {engine}, .* conda-forge: .*it with .*{how}"):
        install_engine(WorkerSettings(engine=engine, device="cpu", name="m"))
