"""The client commands with what Windows lacks taken away. None of this runs on Windows itself."""

import errno
import io
import json
import re
import signal
import socket
import sys
from argparse import Namespace

import pytest

from benchmarks.rig import ROOT
from tests import command_line
from tests.command_line import finished, started, tokenspool
from tests.scripted_worker import say
from tokenspool.commands.client import connection, console

CODE_PAGE = {"PYTHONIOENCODING": "cp1252"}
TEXT = "Zoë 🦊"


@pytest.fixture(autouse=True)
def like_windows(monkeypatch):
    program = (sys.executable, "-X", "warn_default_encoding", "-m", "tests.like_windows")
    monkeypatch.setattr(command_line, "TOKENSPOOL", program)
    monkeypatch.chdir(ROOT)


@pytest.mark.slow
def test_each_command_for_a_job_works(http):
    job_id = tokenspool(http.url, "submit", say(TEXT), "--detach").stdout.strip()
    assert tokenspool(http.url, "stream", job_id, env=CODE_PAGE).stdout == TEXT
    for command in (["status", job_id], ["cancel", job_id, "--json"], ["jobs"]):
        done = tokenspool(http.url, *command, env=CODE_PAGE)
        assert (done.returncode, job_id in done.stdout) == (0, True)


@pytest.mark.parametrize("kind", ["csv", "jsonl", "xlsx"])
@pytest.mark.slow
def test_a_batch_writes_its_results_and_reads_them_back(http, tmp_path, kind):
    (source := tmp_path / "in.jsonl").write_text(json.dumps({"prompt": say(TEXT)}))
    done = tokenspool(http.url, "batch", source, "--out", tmp_path / f"out.{kind}", env=CODE_PAGE)
    assert (done.returncode, "100%|####" in done.stderr) == (0, True)
    again = tokenspool(http.url, "batch", tmp_path / f"out.{kind}", "--column=output", "--dry-run")
    assert again.stdout == f'"{TEXT}"\n'


@pytest.mark.slow
def test_results_that_another_program_has_open_are_written_by_the_next_run(http, tmp_path):
    (source := tmp_path / "in.txt").write_text(say("kept"))
    with (out := tmp_path / "out.csv").open("w"):
        refused = tokenspool(http.url, "batch", source, "--out", out)
    assert (refused.returncode, "Close it if a program has it open" in refused.stderr) == (2, True)
    done = tokenspool(http.url, "batch", source, "--out", out, "--json")
    assert (json.loads(done.stdout)["batches"], '"kept","completed"' in out.read_text()) == (
        [],
        True,
    )


@pytest.mark.parametrize("is_answered", [True, False])
@pytest.mark.slow
def test_ctrl_c_during_a_submit_waits_a_moment_for_the_jobs_id(is_answered):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        with started(url, "submit", "a") as process, server.accept()[0] as request:
            [key] = re.findall(rb"Idempotency-Key: \w+", request.recv(65536))
            process.send_signal(signal.SIGINT)
            with server.accept()[0] as repeat:
                assert key in repeat.recv(65536)
                if is_answered:
                    repeat.sendall(b'HTTP/1.1 202 OK\r\nContent-Length: 15\r\n\r\n{"id": "job_1"}')
                done = finished(process)
    assert (done.returncode, "tokenspool cancel job_1" in done.stderr) == (130, is_answered)


@pytest.mark.slow
def test_the_error_that_windows_gives_for_a_closed_pipe_is_a_broken_pipe(monkeypatch):
    class Closed(io.BytesIO):
        def write(self, data):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(Closed()))
    with pytest.raises(BrokenPipeError):
        console.write("text")


@pytest.mark.slow
def test_a_command_to_paste_has_no_single_quotes_on_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    line = connection.command_line(Namespace(url="http://[::1]:8000"), "cancel", "job_1")
    assert line == "tokenspool cancel job_1 --url http://[::1]:8000"
