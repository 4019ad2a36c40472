import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
import uuid

import pytest

from benchmarks.rig import TOKENSPOOL, clean_environment
from tests.command_line import finished, started, tokenspool
from tests.flaky_line import FlakyLine, dead_url
from tests.scripted_worker import say, undisturbed

JOB_ID = re.compile(r"job_[0-9a-f]{40}")


def test_stdout_has_the_text_and_nothing_else(http):
    text = "Zoë 🦊\r\n\x1b[31m"
    done = tokenspool(http.url, "submit", say(text), env={"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stdout) == (0, text)
    assert http.job(JOB_ID.search(done.stderr)[0])["status"] == "completed"


@pytest.mark.slow
def test_a_chat_with_tools_prints_its_message_and_is_deleted(http, tmp_path):
    chat = [{"role": "user", "content": "Zu spät"}, {"role": "assistant", "content": "b"}]
    (file := tmp_path / "chat.json").write_text(json.dumps(chat, ensure_ascii=False), "cp1252")
    options = ["--messages", f"@{file}", "--tools", '[{"name": "clock"}]', "--tool-choice", "none"]
    done = tokenspool(http.url, "submit", say("c"), *options, "--system", "s", "--parsed")
    assert json.loads(done.stdout) == {"role": "assistant", "content": "c"}
    job_id = JOB_ID.search(done.stderr)[0]
    asked = http.job(job_id)["request"]
    assert [each["content"] for each in asked["messages"]] == ["s", "Zu spät", "b", say("c")]
    assert asked["tools"] == [{"type": "function", "function": {"name": "clock"}}]

    assert tokenspool(http.url, "delete", "job_unknown", job_id).returncode == 2
    assert http.get(f"/v1/jobs/{job_id}").status_code == 404


def test_a_terminal_gets_no_control_characters_from_a_model(http):
    ours, theirs = pty.openpty()
    command = [*TOKENSPOOL, "submit", say("a\x1b[2Jb"), "--url", http.url]
    subprocess.run(command, stdout=theirs, env=clean_environment(), check=True)
    assert os.read(ours, 1000) == rb"a\x1b[2Jb"
    os.close(ours)
    os.close(theirs)


def test_a_prompt_comes_from_an_argument_a_file_or_stdin(http, tmp_path):
    def request(*arguments, **more):
        done = tokenspool(http.url, "submit", "--detach", "--max-tokens", 1, *arguments, **more)
        return http.result(done.stdout.removesuffix("\n"))["request"]

    (file := tmp_path / "report.txt").write_bytes("café\r\ntwo\r\n".encode("utf-16"))
    assert request("Sum", "up:", "--file", file, "--system", "Be brief")["messages"] == [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "Sum up:\n\ncafé\ntwo"},
    ]
    asked = request("--raw", "--seed", 2**63 + 1, "--stop", "a,b", "--stop", "c", stdin=b"piped\n")
    assert (asked["prompt"], asked["seed"], asked["stop"]) == ("piped", 2**63 + 1, ["a,b", "c"])


def test_the_servers_variables_are_not_taken_for_the_jobs(http):
    theirs = {"TOKENSPOOL_MODEL": "/models/x", "TOKENSPOOL_WEBHOOK_URL": "nowhere"}
    assert tokenspool(http.url, "submit", say("a"), env=theirs).stdout == "a"
    refused = tokenspool(http.url, "submit", "a", env={"TOKENSPOOL_JOB_MODEL": "other"})
    assert (refused.returncode, "'other' is not served" in refused.stderr) == (2, True)


def test_json_gives_each_event_once_through_dropped_connections(http):
    job_id = http.run("dropped", max_tokens=60)["id"]
    with FlakyLine(http.url, ("cut", 700), ("cut", 900)) as line:
        done = tokenspool(line.url, "stream", job_id, "--json")
    events = [json.loads(each) for each in done.stdout.splitlines()]
    assert events == [event | {"job_id": job_id} for event in http.events(job_id)]
    assert "trying again" in done.stderr


def test_exit_codes_tell_failed_cancelled_and_unreachable_apart(http):
    failed = tokenspool(http.url, "submit", "--raw", "[fail:2]")
    assert (failed.returncode, failed.stdout) == (1, undisturbed("[fail:2]", 2))
    assert "as scripted" in failed.stderr
    job_id = http.submit("[hold:1]")
    assert tokenspool(http.url, "cancel", "job_unknown", job_id).returncode == 2
    assert tokenspool(http.url, "stream", job_id).returncode == 3
    status = tokenspool(http.url, "status", job_id)
    assert (status.returncode, "status    cancelled\n" in status.stdout) == (3, True)
    with dead_url() as url:
        away = tokenspool(url, "jobs", "--patience", 0)
    assert (away.returncode, away.stdout, url in away.stderr) == (4, "", True)


def test_status_without_a_job_shows_each_models_backlog(http):
    job_id = http.submit("[hold:1]")
    http.until_tokens(job_id, 1)
    titles, row = map(str.split, tokenspool(http.url, "status").stdout.splitlines())
    http.cancel(job_id)
    assert dict(zip(titles, row, strict=True)).items() >= {"RUNNING": "1", "BACKLOG": "1"}.items()


def test_ctrl_c_detaches_and_its_commands_resume_and_cancel(http):
    prompt = "[hold:5] detach"
    with started(http.url, "submit", "--raw", prompt) as process:
        assert process.stdout.read(len(text := undisturbed(prompt, 5))).decode() == text
        process.send_signal(signal.SIGINT)
        done = finished(process)
    job_id = JOB_ID.search(done.stderr)[0]
    assert (done.returncode, http.job(job_id)["status"]) == (130, "running")
    told = dict(re.findall(r"(resume|cancel): tokenspool (.*) --url", done.stderr))
    assert tokenspool(http.url, *shlex.split(told["cancel"])).returncode == 0
    resumed = tokenspool(http.url, *shlex.split(told["resume"]))
    assert (resumed.returncode, resumed.stdout) == (3, "")


def test_jobs_lists_by_status_metadata_and_words(http):
    mark = uuid.uuid4().hex
    ids = [http.run(f"a\x1b[2J\n{n}", max_tokens=1, metadata={"m": mark})["id"] for n in range(3)]
    table = tokenspool(http.url, "jobs", "--metadata", f"m={mark}", "--limit", 2).stdout
    assert (JOB_ID.findall(table), table.count("\n"), "\x1b" in table) == (ids[:0:-1], 3, False)
    done = tokenspool(
        http.url, "jobs", "--metadata", f"m={mark}", "--status", "completed", "--json"
    )
    assert [json.loads(line)["id"] for line in done.stdout.splitlines()] == ids[::-1]
    wanted = http.run(f"a late {mark} parcel", max_tokens=1)["id"]
    found = tokenspool(http.url, "jobs", "--search", f'"late {mark}"').stdout
    assert JOB_ID.findall(found) == [wanted]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["submit"], "there is no prompt"),
        (["submit", "--file", "absent.txt"], "cannot read absent.txt"),
        (["submit", "a", "--metadata", "x"], "KEY=VALUE"),
        (["submit", "a", "--max-tokens", "9999"], "maximum context length is 8192"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(http, arguments, cause):
    done = tokenspool(http.url, *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr


def test_help_has_examples_and_loads_nothing_slow():
    script = (
        "import sys; from tokenspool.cli import parser_for\n"
        "for name in 'submit', 'stream', 'status', 'cancel', 'jobs', 'batch':\n"
        "    assert name in parser_for(name).format_help().split('examples:')[1]\n"
        "print(*{'httpx2', 'openpyxl', 'tqdm', 'redis', 'torch', 'flask'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"
