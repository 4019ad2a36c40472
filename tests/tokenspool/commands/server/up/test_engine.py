"""`up` and `worker` starting a real outside engine."""

import json
import os
import shutil
import signal
import stat
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from benchmarks.rig import TOKENSPOOL, is_alive, wait_for
from tests.deployment import logged, take_tokens, text_of
from tests.programs import needed
from tests.tiny_adapters import greedy_tokens, save_adapter
from tests.tiny_gguf import save_as_gguf
from tests.tiny_models import save_tiny_model
from tests.tokenspool.commands.server.up.test_up import client_of, interrupt, start_up

PROMPT = [0, *range(270, 310)]
LONG = {"max_tokens": 1900, "temperature": 0, "ignore_eos": True}
# Each of its layers has a Mamba-2 state space beside its attention.
HYBRID = {"family": "falcon_h1", "head_dim": 32, "mamba_d_ssm": 128, "mamba_n_heads": 4} | {
    "mamba_d_head": 32,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}
VLLM_SECONDS = 1200
# Uncompiled, and with the engine's core and its worker in one process, it starts in half the time.
VLLM_OPTIONS = ("--engine", "vllm", "--engine-args", "--enforce-eager", "--concurrency", 4)
VLLM_VARIABLES = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
needs_vllm = pytest.mark.skipif(not shutil.which("vllm"), reason="see `make test-vllm`")


@pytest.fixture(scope="module")
def tiny_gguf(tiny_model, tmp_path_factory):
    return save_as_gguf(tiny_model, tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.fixture
def with_grandchild(tmp_path):
    """The variables of a llama-server that, as vLLM does, has a process which outlives it."""
    (program := tmp_path / "bin" / "llama-server").parent.mkdir()
    stubborn = "(trap '' TERM; exec sleep 600) &"
    program.write_text(f'#!/bin/sh\n{stubborn}\nexec {needed("llama-server")} "$@"\n')
    program.chmod(0o755)
    return {"PATH": f"{program.parent}:{os.environ['PATH']}"}


def engines_of(supervisor):
    children = psutil.Process(supervisor.popen.pid).children(recursive=True)
    return [each for each in children if is_alive(each) and _socket_of(each)]


def _socket_of(process):
    return next((Path(each) for each in process.cmdline() if each.endswith("engine.sock")), None)


def tokens_of(http, model):
    job_id = http.submit(PROMPT, model=model, max_tokens=16, temperature=0, ignore_eos=True)
    return [event["token_id"] for event in http.events(job_id)[:-1]]


def assert_nothing_outlives_kill_9(supervisor):
    family, sockets = supervisor.family(), list(map(_socket_of, engines_of(supervisor)))
    supervisor.popen.kill()
    wait_for(lambda: not any(map(is_alive, family)), what="the end of every process")
    assert sockets
    assert not any(each.parent.exists() for each in sockets)


@pytest.mark.slow
def test_up_keeps_its_engine_private_restarts_it_and_leaves_nothing_behind(
    deployment, tiny_gguf, with_grandchild
):
    options = ("--engine", "llama-server", "--model", tiny_gguf, "--dtype", "float32")
    limits = ("--devices", "cpu:2", "--threads", 1, "--step-timeout", 4)
    up = start_up(deployment, *options, *limits, "--engine-args", "--metrics", env=with_grandchild)
    with client_of(up) as http:
        assert "llama-server: " in up.output
        assert [each["concurrency"] for each in http.workers()] == [2]
        [engine] = engines_of(up)
        socket, key = _socket_of(engine), engine.environ()["LLAMA_API_KEY"]
        assert (engine.net_connections("inet"), engine.cmdline()[-1]) == ([], "--metrics")
        assert stat.S_IMODE(socket.parent.stat().st_mode) == 0o700
        assert not any(key in word for each in up.family() for word in each.cmdline())
        assert key not in up.output
        with httpx.Client(transport=httpx.HTTPTransport(uds=str(socket))) as stranger:
            assert stranger.get("http://engine/slots").status_code == 401
        assert not any("libtorch" in m.path for each in up.family() for m in each.memory_maps())

        undisturbed = http.run(PROMPT, **LONG)["text"]
        for fault, said in ((signal.SIGKILL, "killed by signal 9"), (signal.SIGSTOP, "no step")):
            [engine] = engines_of(up)
            old = [engine, *engine.children()]
            with http.follow(job_id := http.submit(PROMPT, **LONG)) as events:
                seen = take_tokens(events, 3)
                engine.send_signal(fault)
                assert text_of(seen + logged(events)) == undisturbed
            assert http.job(job_id)["attempts"] > 1
            assert said in up.output
            assert [is_alive(each) for each in old] == [False, False]
    assert_nothing_outlives_kill_9(up)


@pytest.mark.slow
def test_a_worker_serves_each_adapter_under_its_name_on_one_engine(
    deployment, tiny_model, tiny_gguf, with_grandchild, tmp_path
):
    folders = {name: save_adapter(tiny_model, tmp_path / name, ord(name)) for name in "xy"}
    deployment.redis()
    options = ("--engine", "llama-server", "--model", str(tiny_gguf), "--name", "base")
    adapters = [f"{name}={folder}/adapter.gguf" for name, folder in folders.items()]
    worker = deployment.run(
        *(*TOKENSPOOL, "worker", "--redis-url", deployment.redis_url, *options),
        *("--dtype", "float32", "--device", "cpu", "--threads", "1", "--adapter", *adapters),
        env=with_grandchild,
    )
    http = deployment.client(deployment.api())
    references = {"base": tiny_model} | {name: each / "merged" for name, each in folders.items()}
    expected = {name: greedy_tokens(each, PROMPT, 16) for name, each in references.items()}
    assert len(set(map(tuple, expected.values()))) == 3
    for name in expected:
        worker.says(f"serves {name} with")
    # The second round finds each prompt in the engine's cache, computed under another adapter.
    for name in [*expected, *expected]:
        assert tokens_of(http, name) == expected[name], name
    [engine] = engines_of(worker)
    socket = _socket_of(engine)
    interrupt(worker)
    assert not socket.parent.exists()


def test_an_engine_that_cannot_load_ends_the_worker_with_its_reason(
    deployment, tiny_gguf, with_grandchild, tmp_path
):
    (file := tmp_path / "odd.gguf").write_bytes(
        tiny_gguf.read_bytes().replace(b"blk.0.attn_q.", b"blk.0.attn_z.")
    )
    deployment.redis()
    options = ("--redis-url", deployment.redis_url, "--engine", "llama-server", "--model", file)
    worker = deployment.run(*TOKENSPOOL, "worker", *map(str, options), env=with_grandchild)
    assert worker.popen.wait(120) == 2
    last = worker.output.splitlines()[-1]
    assert "exited with status 1 before it was ready" in last
    assert "blk.0.attn_q.weight" in last


@pytest.mark.slow
def test_auto_takes_llama_server_for_a_refused_file_and_leaves_nothing_behind(
    deployment, tiny_model, tmp_path, with_grandchild
):
    def add_tensor(writer, _):
        # llama.cpp adds a bias to any Llama's attention output.
        writer.add_tensor("blk.0.attn_output.bias", np.zeros(hidden, np.float32))

    hidden = json.loads((tiny_model / "config.json").read_text())["hidden_size"]
    file = save_as_gguf(tiny_model, tmp_path / "odd.gguf", change=add_tensor)
    options = ("--model", file, "--name", "odd", "--dtype", "float32", "--devices", "cpu")
    up = start_up(deployment, *options, "--threads", 1, env=with_grandchild)
    with client_of(up) as http:
        assert tokens_of(http, "odd") == greedy_tokens(tiny_model, PROMPT, 16)
    assert up.output.count("Chose llama-server for odd, as the built-in engine cannot") == 1
    [engine] = engines_of(up)
    assert "GOMP_SPINCOUNT" not in engine.environ()
    assert not any("libtorch" in m.path for each in up.family() for m in each.memory_maps())
    assert_nothing_outlives_kill_9(up)


@pytest.mark.slow
def test_auto_keeps_the_engine_of_the_jobs_that_wait(deployment, tiny_gguf, with_grandchild):
    deployment.redis()
    http = deployment.client(deployment.api())
    options = ("--name", "m", "--dtype", "float32", "--device", "cpu", "--threads", "1")

    def start(*more):
        where = ("--redis-url", deployment.redis_url, "--model", str(tiny_gguf))
        worker = deployment.run(*TOKENSPOOL, "worker", *where, *options, *more, env=with_grandchild)
        worker.says("serves m with")
        return worker

    interrupt(start("--engine", "llama-server"))
    job_id = http.submit(PROMPT, model="m", max_tokens=4)
    worker = start()
    assert "Chose llama-server for m, as jobs" in worker.output
    assert http.result(job_id)["status"] == "completed"
    interrupt(worker)
    worker = deployment.real_worker(tiny_gguf, "--name", "m")
    worker.says("Chose the built-in engine for m")


@pytest.mark.slow
def test_a_model_that_is_only_slow_goes_back_to_the_built_in_engine_if_vllm_fails(
    deployment, tmp_path
):
    (program := tmp_path / "bin" / "vllm").parent.mkdir()
    program.write_text("#!/bin/sh\necho 'ValueError: no such architecture'; exit 1\n")
    program.chmod(0o755)
    model, path = save_tiny_model(tmp_path / "m", "gpt2"), f"{program.parent}:{os.environ['PATH']}"
    up = start_up(deployment, "--model", model, "--devices", "cpu", env={"PATH": path})
    with client_of(up) as http:
        assert [each["engine"] for each in http.workers()] == ["builtin"]
    up.says(r"Chose vllm (?s:.*)built-in engine after all: .*no such architecture")


def start_vllm(deployment, *options):
    everything = (*VLLM_OPTIONS, "--dtype", "float32", "--threads", 1, *options)
    up = start_up(deployment, *everything, env=VLLM_VARIABLES)
    up.says("is ready at", VLLM_SECONDS)
    return up


@pytest.mark.vllm
@needs_vllm
@pytest.mark.timeout(VLLM_SECONDS)
def test_up_starts_vllm_with_an_adapter_and_none_of_its_processes_outlives_kill_9(
    deployment, tmp_path
):
    model = save_tiny_model(tmp_path / "model", head_dim=32)
    adapter = save_adapter(model, tmp_path / "adapter", 1)
    up = start_vllm(deployment, "--model", model, "--name", "base", "--adapter", f"tuned={adapter}")
    base, tuned = (greedy_tokens(each, PROMPT, 16) for each in (model, adapter / "merged"))
    assert base != tuned
    with client_of(up) as http:
        assert [tokens_of(http, name) for name in ("base", "tuned", "base")] == [base, tuned, base]
    [engine] = engines_of(up)
    assert engine.children()
    assert_nothing_outlives_kill_9(up)


@pytest.mark.vllm
@needs_vllm
@pytest.mark.timeout(VLLM_SECONDS)
def test_vllm_serves_a_hybrid_that_the_built_in_engine_refuses_and_is_restarted_when_it_hangs(
    deployment, tmp_path
):
    model = save_tiny_model(tmp_path / "model", **HYBRID)
    options = ("--model", model, "--dtype", "float32", "--concurrency", 4, "--step-timeout", 40)
    up = start_up(deployment, *options, "--threads", 1, env=VLLM_VARIABLES)
    up.says(r"Chose vllm for (?s:.*)is ready at", VLLM_SECONDS)
    with client_of(up) as http:
        assert tokens_of(http, str(model)) == greedy_tokens(model, PROMPT, 16)
    [engine] = engines_of(up)
    # Its HTTP server goes on answering, and says that it is healthy.
    for core in (cores := engine.children(recursive=True)):
        core.suspend()
    up.says(r"made no step(?s:.*)Starting vllm")
    wait_for(lambda: not any(map(is_alive, [engine, *cores])), what="the hung engine's end")
    interrupt(up)
