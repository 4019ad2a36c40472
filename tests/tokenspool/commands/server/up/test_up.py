"""`tokenspool up`, as a user runs it."""

import json
import re
import shlex
import signal
import socket
import sqlite3
import subprocess
import sys
import sysconfig
import venv
from contextlib import closing
from pathlib import Path
from shutil import copytree, ignore_patterns, rmtree

import psutil
import pytest

from benchmarks.rig import ROOT, TOKENSPOOL, clean_environment, free_port, is_alive, wait_for
from tests.deployment import Http, logged, take_tokens, text_of
from tests.tiny_models import save_tiny_model
from tokenspool.commands.server.up.storage import own_redis
from tokenspool.tasks.config.settings import DEFAULT_MODEL

LONG = {"max_tokens": 1500, "seed": 3, "ignore_eos": True}


def start_up(deployment, *options, program=TOKENSPOOL, **how):
    where = ("--data-dir", str(deployment.folder / "data"), "--port", str(free_port()))
    return deployment.run(*program, "up", *where, *map(str, options), **how)


def client_of(up):
    return Http(up.says(r"is ready at (\S+)\. ")[1])


def interrupt(up):
    family = up.family()
    up.popen.send_signal(signal.SIGINT)
    assert up.popen.wait(60) == 0
    assert [each for each in family if is_alive(each)] == []


@pytest.mark.slow
def test_the_default_model_answers_the_printed_curl_line_and_holds_its_weights_once(deployment):
    up = start_up(deployment, "--devices", "cpu", "--kv-tokens", 2048)
    with client_of(up) as http:
        [worker] = http.workers()
        held = psutil.Process(worker["pid"]).memory_info().rss
        assert held < worker["weights_bytes"] + worker["kv_bytes"] + 600e6
        assert (worker["model"], worker["kernels"].split()[0]) == (DEFAULT_MODEL, "native")
        assert f"{worker['kernels']} kernels" in up.output

        _, _, url, _, body = shlex.split(up.says(r"curl .*\n")[0])
        text = http.post(url, content=json.dumps(json.loads(body) | {"temperature": 0})).text
        assert re.search("light|scatter", text)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        job = http.run(messages=question, temperature=0, max_tokens=200)
        assert ("Paris" in job["text"], job["finish_reason"]) == (True, "stop")
    interrupt(up)


@pytest.mark.slow
def test_up_restarts_its_children_and_they_die_with_it(deployment, tiny_model):
    up = start_up(deployment, "--model", tiny_model, "--devices", "cpu:1", "--threads", 1)
    with client_of(up) as http:
        finished = http.run("once", **LONG)
        with http.follow(job_id := http.submit("once", **LONG)) as events:
            seen = take_tokens(events, 3)
            for child in up.family()[1:]:
                if "api" not in child.cmdline():
                    child.kill()
            assert text_of(seen + logged(events)) == finished["text"]
        assert http.job(job_id)["attempts"] == 2

    family = up.family()
    up.popen.kill()
    wait_for(lambda: not any(map(is_alive, family)))


@pytest.mark.slow
def test_jobs_outlive_kill_9_of_everything(deployment, tiny_model):
    up = start_up(deployment, "--model", tiny_model, "--devices", "cpu:1", "--threads", 1)
    with client_of(up) as http:
        finished = http.run("once", **LONG)
        # The model is so fast that the kill may come only during a later one.
        ids = [http.submit("once", **LONG) for _ in range(5)]
        http.until_tokens(ids[0], 3)
        up.kill()
    up.start()
    with client_of(up) as http:
        assert http.job(finished["id"]) == finished
        jobs = list(map(http.result, ids))
        assert {job["text"] for job in jobs} == {finished["text"]}
        assert (sorted(job["attempts"] for job in jobs[:-1]), jobs[-1]["attempts"]) == (
            [1, 1, 1, 2],
            1,
        )


@pytest.mark.slow
def test_a_copy_of_the_data_folder_has_the_jobs_that_moved_to_sqlite(deployment, tiny_model):
    data, copy = deployment.folder / "data", deployment.folder / "copy"
    options = ("--model", tiny_model, "--devices", "cpu", "--archive-after", 0)
    with client_of(up := start_up(deployment, *options)) as http:
        job = http.run("once", max_tokens=3)
        with closing(sqlite3.connect(data / "archive/archive.db")) as archive:
            wait_for(lambda: archive.execute("SELECT id FROM jobs").fetchall() == [(job["id"],)])
    interrupt(up)
    subprocess.run(["cp", "-a", data, copy], check=True)
    rmtree(data)
    with client_of(start_up(deployment, *options, "--data-dir", copy)) as http:
        assert http.get("/v1/jobs?search=once").json()["data"] == [job]


@pytest.mark.slow
def test_from_a_wheel_with_no_redis_and_no_compiler_it_gets_a_redis_and_serves(
    deployment, tiny_model, tmp_path
):
    bare = {"PATH": str(tmp_path), "CC": "", "TOKENSPOOL_KERNEL_DIR": str(tmp_path)}
    bare["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    program = install_wheel(tmp_path)
    # A folder whose own modules have our packages' names.
    for name in ("tasks", "web", "workers"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    options = ("--model", tiny_model, "--devices", "cpu")
    up = start_up(deployment, *options, program=program, env=bare, cwd=tmp_path)
    with client_of(up) as http:
        assert "Getting redis-server from conda-forge" in up.output
        assert "no C compiler" in up.output
        job_id = http.submit("once", max_tokens=40)
        assert text_of(http.events(job_id)) == http.result(job_id)["text"]
        assert http.cancel(http.submit("once"))["status"] == "cancelled"
    interrupt(up)
    assert list(
        tmp_path.glob(
            "env/lib/*/site-packages/tokenspool/workers/engine/kernels/cpu/csrc/kernels.c"
        )
    )


@pytest.mark.slow
def test_a_config_serves_several_models_and_a_worker_adds_one_more(
    deployment, tiny_model, tmp_path
):
    save_tiny_model(tmp_path / "wide", seed=1, intermediate_size=4096)
    (tmp_path / "models.toml").write_text(
        f'[[model]]\nmodel = "{tiny_model}"\nname = "narrow"\nconcurrency = 2\n'
        '[[model]]\nmodel = "wide"\ndefault = true\ncontext = 512\n'
    )
    up = start_up(deployment, "--config", tmp_path / "models.toml", "--devices", "cpu")
    with client_of(up) as http:
        narrow, wide = sorted(http.workers(), key=lambda each: each["model"])
        assert (narrow["concurrency"], wide["context_length"]) == (2, 512)
        _, _, url, _, body = shlex.split(up.says(r"curl .*\n")[0])
        assert http.post(url, content=body).status_code == 200

        added = ("--model", str(tiny_model), "--name", "added", "--device", "cpu", "--threads", "1")
        deployment.run(*TOKENSPOOL, "worker", "--data-dir", str(deployment.folder / "data"), *added)
        body = {"model": "added", "prompt": "once", "max_tokens": 1}
        wait_for(lambda: http.post("/v1/jobs", json=body).status_code == 503, what="its loading")
        wait_for(lambda: http.post("/v1/jobs", json=body).status_code == 202, 180)
        jobs = [http.run("once", model=m, max_tokens=20, seed=1) for m in (None, "narrow", "added")]
        assert [job["model"] for job in jobs] == ["wide", "narrow", "added"]
        assert jobs[0]["text"] != jobs[1]["text"] == jobs[2]["text"]
    interrupt(up)


def install_wheel(folder):
    """Into a new environment that borrows this one's dependencies, and not its project."""
    unwanted = ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "tests", "docs")
    source = copytree(ROOT, folder / "source", ignore=unwanted)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, source], check=True)
    venv.create(folder / "env")
    [wheel], [packages] = folder.glob("*.whl"), folder.glob("env/lib/*/site-packages")
    python = folder / "env/bin/python"
    subprocess.run([*pip, "--python", python, "install", "--no-deps", wheel], check=True)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return [str(folder / "env/bin/tokenspool")]


@pytest.mark.slow
def test_on_a_disk_that_is_nearly_full_it_starts_and_refuses_jobs(deployment, tiny_model):
    limits = ("--disk-reserve", "900TB", "--redis-memory", "100MB")
    up = start_up(deployment, "--model", tiny_model, "--devices", "cpu", *limits)
    with client_of(up) as http:
        assert http.get("/v1/status").json()["redis"]["memory_limit_bytes"] == 10**8
        up.says("New jobs are refused: Redis's disk is nearly full: .*data/redis has")
        wait_for(lambda: "disk is nearly full" in http.post("/v1/jobs", json={"prompt": "x"}).text)
    interrupt(up)


def refusal(*arguments, env=None):
    done = subprocess.run(
        [*TOKENSPOOL, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=clean_environment() | {"TOKENSPOOL_LOG_LEVEL": "warning"} | (env or {}),
        timeout=120,
    )
    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "")
    return line


@pytest.mark.usefixtures("redis_program")
class TestOneClearLine:
    @pytest.fixture
    def up(self, tmp_path):
        yield lambda *options, **how: refusal(
            "up", "--data-dir", tmp_path, "--port", 0, *options, **how
        )
        assert not [
            each for each in psutil.process_iter(["cwd"]) if str(tmp_path) in str(each.info["cwd"])
        ]

    def test_a_port_in_use(self, up):
        with socket.create_server(("127.0.0.1", 0)) as taken:
            assert f"port {taken.getsockname()[1]} is in use" in up(
                "--port", taken.getsockname()[1]
            )

    def test_an_unknown_model(self, up):
        assert "nobody/no-model is not a folder" in up(
            "--model", "nobody/no-model", env={"HF_HUB_OFFLINE": "1"}
        )

    @pytest.mark.slow
    def test_an_unsupported_model(self, up, tmp_path):
        (tmp_path / "config.json").write_text('{"model_type": "t5"}')
        assert "encoder-decoder" in up("--model", tmp_path)

    def test_a_gpu_that_is_not_there(self, up):
        assert "no GPU 99" in up("--devices", "99:8")

    def test_a_memory_limit_for_a_redis_that_is_not_its_own(self, up, tmp_path):
        assert "set maxmemory" in up(
            "--redis-memory", "1GB", "--redis-url", f"unix://{tmp_path}/no"
        )

    @pytest.mark.parametrize("command", ["up", "api", "worker"])
    def test_a_redis_that_would_lose_jobs(self, command, deployment):
        url = deployment.redis("--appendonly", "no").url
        env = {"TOKENSPOOL_PORT": "0", "TOKENSPOOL_REDIS_URL": url}
        assert "--allow-data-loss" in refusal(command, env=env)

    def test_a_data_folder_in_use(self, up, tmp_path):
        with own_redis(tmp_path / "redis"):
            assert "another tokenspool uses" in up()
            assert Path(tmp_path, "redis").stat().st_mode & 0o077 == 0

    @pytest.mark.parametrize("command", ["up", "api", "worker"])
    def test_an_unreachable_redis(self, command, tmp_path):
        env = {"TOKENSPOOL_PORT": "0", "TOKENSPOOL_REDIS_URL": f"unix://:secret@{tmp_path}/none"}
        line = refusal(command, env=env)
        assert ("cannot reach Redis" in line, "secret" in line) == (True, False)

    @pytest.mark.parametrize(
        ("arguments", "env", "cause"),
        [
            (["upp"], {}, "did you mean up?"),
            (["api"], {}, "needs --redis-url"),
            (["worker", "--data-dir", "/nowhere"], {}, "no `tokenspool up` runs in /nowhere"),
            (["up", "--config", "/nowhere.toml"], {}, "cannot read /nowhere.toml"),
            (["up", "--config", "m.toml", "--model", "m"], {}, "model goes in a [[model]] table"),
            (["up", "--concurrency", "0"], {}, "--concurrency: '0' is not a number from 1"),
            (
                ["up"],
                {"TOKENSPOOL_PORT": "tcp://10"},
                "TOKENSPOOL_PORT: 'tcp://10' is not a number",
            ),
            (["up"], {"TOKENSPOOL_DTYPE": "int4"}, "TOKENSPOOL_DTYPE: invalid choice"),
        ],
    )
    def test_a_bad_setting(self, arguments, env, cause):
        assert cause in refusal(*arguments, env=env)
