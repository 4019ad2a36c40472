"""What an engine is started with, on a machine whose nvidia-smi shows three GPUs of 24 GiB."""

import json
import logging
import os
import sys
from pathlib import Path

import pytest

from tests.tokenspool.commands.server.up.planning import plan_workers
from tests.workers.checkpoints.gguf.test_description import SMALL, write
from tokenspool.cli import main
from tokenspool.commands.server.up.config import read_config
from tokenspool.commands.server.up.devices import ModelPlan
from tokenspool.commands.server.up.engine import install_engine, launcher_for
from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers import programs
from tokenspool.workers.checkpoints.adapters import one_for_each_name
from tokenspool.workers.outside.launching.gpus import showing_only, take_turn_to_load

GIB = 2**30
# Llama 3 8B's shape: 128 KiB of KV a token.
SHAPE = {"context_length": 131072, "block_count": 32, "embedding_length": 4096} | {
    "attention.head_count": 32,
    "attention.head_count_kv": 8,
}


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    cards = "".join(f"echo '{n}, GPU-{n}abc, 24576'\n" for n in range(3))
    for name, body in (("nvidia-smi", cards), ("vllm", ""), ("llama-server", "")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.chdir(tmp_path)
    # A command sets up logging for the whole process.
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    write(tmp_path / "m.gguf", SMALL, **{f"llama.{k}": v for k, v in SHAPE.items()})
    os.truncate(tmp_path / "m.gguf", 5 * GIB)
    for name, rank in (("narrow", 4), ("wide", 48), ("huge", 1024)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "adapter_config.json").write_text(json.dumps({"r": rank}))
        (tmp_path / name / "adapter_model.safetensors").touch()


def never():
    raise AssertionError("torch was asked")


def planned(devices, **settings):
    return plan_workers([ModelPlan(WorkerSettings(**settings), devices)], never)


def line_of(settings):
    return launcher_for(settings).command(Path("/run/e.sock"), "secret").line


def values(settings, *flags):
    line = line_of(settings)
    return [line[line.index(flag) + 1] for flag in flags]


def test_vllm_spreads_over_the_gpus_that_are_joined_and_sees_no_other(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,GPU-0a,1")
    pair, single = planned("0+1:64,2", engine="vllm", engine_args="--hf-overrides '{\"a\": 1}'")
    flags = ("--tensor-parallel-size", "--gpu-memory-utilization")
    assert values(pair, *flags, "--max-num-seqs") == ["2", "0.9", "64"]
    assert values(single, *flags) == ["1", "0.9"]
    seen = [showing_only(each)["CUDA_VISIBLE_DEVICES"] for each in (pair.device, "2", "cpu")]
    assert seen == ["2,GPU-0a", "1", ""]
    assert line_of(pair)[-2:] == ["--hf-overrides", '{"a": 1}']


def test_auto_gives_each_gpu_an_engine_and_an_attached_worker_takes_none(monkeypatch):
    assert [each.device for each in planned("auto", engine="vllm")] == ["0", "1", "2"]
    assert len(planned("auto", engine="vllm", engine_url="unix:///run/e.sock")) == 1
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    [alone] = planned("auto", engine="vllm")
    assert "--kv-cache-memory-bytes" in line_of(alone)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(StartError, match="no GPU 1: nvidia-smi shows 1 with CUDA_VISIBLE"):
        planned("0+1", engine="vllm")


@pytest.mark.parametrize(
    ("devices", "settings", "slots", "context"),
    [
        ("0", {}, 4, 31744),
        ("0:16", {}, 16, 7936),
        ("0", {"context": 4096}, 16, 4096),
        ("0", {"kv_tokens": 8192, "concurrency": 8}, 8, 1024),
        ("0+1", {}, 4, 76032),
        ("0,0,0", {}, 2, 4096),
    ],
)
def test_llama_server_s_slots_and_context_fit_its_share(devices, settings, slots, context):
    first, *_ = planned(devices, engine="llama-server", model="m.gguf", **settings)
    assert values(first, "--parallel", "--ctx-size") == [f"{slots}", f"{slots * context}"]
    assert values(first, "--cache-ram", "--ctx-checkpoints") == ["0", "2"]


def test_a_config_divides_a_gpu_between_engines_and_finds_adapters_beside_it(tmp_path):
    (tmp_path / "large").mkdir()
    with (tmp_path / "large" / "model.safetensors").open("wb") as weights:
        weights.truncate(9 * GIB)
    (tmp_path / "models.toml").write_text(
        '[[model]]\nmodel = "large"\nengine = "vllm"\nadapter = {a = "narrow", b = "wide"}\n'
        '[[model]]\nmodel = "m.gguf"\nengine = "llama-server"\nengine_args = "--mlock"\n'
        '[[model]]\nmodel = "org/far"\nengine = "vllm"\nengine_url = "unix:///run/e.sock"\n'
    )
    plans = read_config(tmp_path / "models.toml", ModelPlan(WorkerSettings(), "0"))
    vllm, llama, _ = plan_workers(plans, never)
    # Of 21.6 GiB they need 12 and 6.5, and each gets half of the rest.
    assert [round(24 * each.memory_fraction, 2) for each in (vllm, llama)] == [13.55, 8.05]
    flags = ("--gpu-memory-utilization", "--lora-modules", "--max-lora-rank", "--max-loras")
    assert values(vllm, *flags) == ["0.5646", f"a={tmp_path}/narrow", "64", "2"]
    assert (values(llama, "--ctx-size"), line_of(llama)[-1]) == (["16384"], "--mlock")
    assert [each.served_names for each in one_for_each_name(vllm)] == [["large"], ["a"], ["b"]]


@pytest.mark.parametrize("command", ["up", "worker"])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--engine builtin --engine-args --mlock", "is for an outside engine"),
        ("--engine builtin --adapter a=narrow", "--adapter needs an outside engine"),
        ("--adapter a=narrow --quantize int8", "--quantize is for the built-in engine"),
        ("--engine vllm --engine-args --port=1", "may not hold --port"),
        ("--engine vllm --engine-args '", "cannot be split into words"),
        ("--engine vllm --kv-tokens 4096", "leave out --kv-tokens"),
        ("--engine vllm --adapter narrow", "is not NAME=PATH"),
        ("--engine vllm --adapter a=narrow a=wide", "two models are named a"),
        ("--engine vllm --adapter a=./absent", "not a folder with adapter_config.json"),
        ("--engine vllm --adapter a=narrow,b=huge", "b has rank 1024; vLLM's limit is 512"),
        (f"--engine vllm --adapter {' '.join(f'a{n}=wide' for n in range(33))}", "limit is 32"),
        ("--engine llama-server", "needs a GGUF file"),
        ("--engine llama-server --model absent.gguf", "there is no file absent.gguf"),
        ("--engine llama-server --model m.gguf --context 200000", "beyond the model's 131072"),
        ("--engine llama-server --model m.gguf --adapter a=wide", "convert_lora_to_gguf.py"),
        ("--engine llama-server --model m.gguf --adapter a=m.gguf", "a model, not an adapter"),
    ],
    ids=lambda value: value[:50],
)
def test_what_cannot_start_is_refused_in_one_line(command, options, cause, tmp_path, capsys):
    assert cause in refusal(command, options, tmp_path, capsys)


@pytest.mark.parametrize(
    ("engine", "device", "wanted"),
    [
        ("llama-server", "1", "==9222[build=cuda*]"),
        ("llama-server", "cpu", "==9222[build=cpu*]"),
        ("vllm", "auto", "vllm==0.32.0"),
        ("vllm", "cpu", "vllm==0.32.0+cpu"),
    ],
)
def test_a_missing_program_is_installed_once_in_the_build_for_its_device(
    engine, device, wanted, tmp_path, monkeypatch
):
    asked = []

    def install(name, what):
        asked.append(what)
        (folder := programs.programs_folder() / name / "bin").mkdir(parents=True)
        (folder / engine).touch(0o755)
        (folder.parent / programs.COMPLETE).touch()

    monkeypatch.setattr(programs, "install", lambda n, c, end="": install(f"{n}-9222{end}", c))
    monkeypatch.setattr(programs, "install_with_uv", lambda name, words: install(name, words[0]))
    settings = WorkerSettings(engine=engine, device=device, model="m.gguf")
    install_engine(settings)
    (tmp_path / engine).unlink()
    assert not asked
    for _ in range(2):
        install_engine(settings)
    assert asked == [wanted]
    assert Path(line_of(settings)[0]).is_relative_to(programs.programs_folder())
    assert not launcher_for(settings).find("0" if device == "cpu" else "cpu")


def test_a_vllm_on_the_path_is_passed_over_where_its_build_cannot_run(tmp_path):
    (tmp_path / "env/lib/python3.12/site-packages/vllm-0.32.0+cpu.dist-info").mkdir(parents=True)
    (tmp_path / "env/bin").mkdir()
    (tmp_path / "vllm").symlink_to((tmp_path / "vllm").rename(tmp_path / "env/bin/vllm"))
    find = launcher_for(WorkerSettings(engine="vllm")).find
    assert (find("cpu"), find("0")) == (str(tmp_path / "vllm"), None)


def test_vllm_is_not_downloaded_for_a_driver_that_is_too_old(tmp_path):
    (tmp_path / "vllm").unlink()
    with (tmp_path / "nvidia-smi").open("r+") as program:
        cards = program.read().partition("\n")[2]
        program.seek(0)
        program.write(f'#!/bin/sh\ncase "$1" in *driver*) echo 550.54; exit;; esac\n{cards}')
    with pytest.raises(StartError, match=r"driver 580, not 550. Install it with `pip install"):
        install_engine(WorkerSettings(engine="vllm"))


def test_engines_that_share_a_gpu_load_one_after_another():
    with take_turn_to_load("1"):
        assert take_turn_to_load("0+1") is None
        take_turn_to_load("0+2").close()
        take_turn_to_load("cpu").close()
    take_turn_to_load("0+1").close()


def test_an_adapter_that_has_the_model_s_name_is_served_without_its_base():
    settings = WorkerSettings(engine="vllm", name="./a", adapter=("./a=narrow",))
    assert values(settings, "--served-model-name") == ["./a-base"]
    assert [each.served_names for each in one_for_each_name(settings)] == [["./a"]]


def test_auto_leaves_the_device_open_where_torch_cannot_use_the_gpus():
    [worker] = plan_workers([ModelPlan(WorkerSettings(), "auto")], lambda: 0)
    assert worker.device == "auto"


def refusal(command, options, folder, capsys):
    assert main([command, "--redis-url", f"unix://{folder}/no-redis", *options.split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    return line
