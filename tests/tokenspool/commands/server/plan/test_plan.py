"""`tokenspool plan`: exact sizes from a config, and an honest answer about what fits."""

import argparse
import json
import shlex
import subprocess
import sys
from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.tiny_gguf import save_as_gguf
from tests.tiny_models import save_tiny_model
from tokenspool.commands.server.plan import command as plan
from tokenspool.commands.server.plan import footprint
from tokenspool.errors import StartError

# Those of Qwen3-1.7B with a head of its own: 4.06 GB in bfloat16.
FOUR_GB = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "dtype": "bfloat16",
}
# Tracing 28 layers takes a second, and most tests ask about the same model.
measure_once = cache(footprint.of_model)


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr(footprint, "of_model", measure_once)

    def run_plan(*words):
        parser = argparse.ArgumentParser()
        plan.add_arguments(parser)
        capsys.readouterr()
        assert plan.run(parser.parse_args(map(str, words))) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in words else printed

    return run_plan


@pytest.fixture(scope="module")
def four_gb(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a model")
    AutoConfig.for_model("qwen3", **FOUR_GB).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"tie_word_embeddings": False, "num_key_value_heads": 4}),
        ("qwen3", {"head_dim": 24, "num_key_value_heads": 1}),
        ("gpt2", {}),
        ("mixtral", {"num_local_experts": 3}),
    ],
)
def test_weights_and_kv_are_those_of_the_real_model(tmp_path, run, family, config):
    folder = save_tiny_model(tmp_path, family, **config)
    model = AutoModelForCausalLM.from_pretrained(folder)
    cache = model(torch.tensor([[5]]), use_cache=True).past_key_values
    (folder / "model.safetensors").unlink()
    answer = run(folder, "--json")
    assert answer["weights_bytes"] == sum(each.nbytes for each in model.parameters())
    assert answer["kv_bytes_per_token"] == sum(
        x.keys.nbytes + x.values.nbytes for x in cache.layers
    )


def test_fp8_is_planned_for_a_gpu_at_about_half_the_size(run, four_gb):
    options = ("--json", "--memory", "24GB")
    floats, halved = run(four_gb, *options), run(four_gb, *options, "--quantize", "fp8")
    assert (halved["device"], halved["quantization"]) == ("gpu", "fp8")
    assert 0.5 < halved["weights_bytes"] / floats["weights_bytes"] < 0.7
    assert halved["recommended"]["command"].endswith("--quantize fp8")


def test_a_draft_model_s_weights_and_kv_count(run, four_gb, tiny_model):
    options = ("--json", "--for", "cpu", "--memory", "32GB")
    large, small = run(four_gb, *options), run(tiny_model, *options)
    both = run(four_gb, *options, "--draft-model", tiny_model)
    for name in ("weights_bytes", "kv_bytes_per_token"):
        assert both[name] == large[name] + small[name]
    assert f"--draft-model {tiny_model}" in both["recommended"]["command"]
    on_gpu = run(four_gb, "--json", "--for", "gpu", "--memory", "32GB", "--draft-model", tiny_model)
    assert on_gpu["weights_bytes"] == both["weights_bytes"]


def test_the_type_scales_both(run, four_gb):
    narrow, wide = run(four_gb, "--json"), run(four_gb, "--json", "--dtype", "float32")
    assert narrow["kv_bytes_per_token"] == 28 * 8 * 128 * 2 * 2
    for name in ("weights_bytes", "kv_bytes_per_token"):
        assert wide[name] == 2 * narrow[name]


@pytest.mark.parametrize("kind", ["gpu", "cpu"])
def test_four_copies_of_a_4_gb_model_do_not_fit_in_16_gb(run, four_gb, kind):
    answer = run(four_gb, "--memory", "16GB", "--for", kind, "--json")
    one, two, four = answer["options"]
    assert round(answer["weights_bytes"] / 1e9) == 4
    assert [(each["copies"], each["fits"]) for each in (one, two, four)] == [
        (1, True),
        (2, True),
        (4, False),
    ]
    assert one["jobs"] > two["jobs"] > four["jobs"] == 0
    assert answer["recommended"]["copies"] == 1
    job = answer["context"] * answer["kv_bytes_per_token"]
    for each in (one, two):
        fixed = each["weights_bytes"] + each["overhead_bytes"] + each["activation_bytes"]
        assert each["total_bytes"] == fixed + each["kv_bytes"] <= answer["budget_bytes"]
        assert (
            0 <= answer["budget_bytes"] - fixed - each["jobs"] * job < 1.01 * each["copies"] * job
        )


def test_the_table_says_so_and_ends_with_a_command_to_paste(run, four_gb):
    lines = run(four_gb, "--memory", "16GB", "--for", "gpu", "--context", 2048).splitlines()
    rows = {line.split()[0]: line for line in lines if line}
    assert rows["4"].endswith("does not fit")
    jobs = rows["1"].split()[-1]
    expected = ["--model", str(four_gb), "--devices", "0", "--concurrency", jobs]
    assert shlex.split(lines[-1]) == ["tokenspool", "up", *expected, "--context", "2048"]


def test_when_nothing_fits_it_says_what_would(run, four_gb):
    given = (four_gb, "--memory", "6GB", "--for", "gpu", "--json")
    answer = run(*given)
    assert answer["recommended"] is None
    assert "2 such GPUs (--devices 0+1)" in answer["advice"]
    shorter = answer["advice"].split("--context ")[1].split()[0]
    assert run(*given, "--context", shorter)["recommended"]["jobs"] == 1


def test_what_cannot_be_planned_is_refused_in_one_line(run, four_gb, tmp_path):
    with pytest.raises(StartError, match=r"99,999, but .* takes 32,768 at most"):
        run(four_gb, "--context", 99_999)
    with pytest.raises(StartError, match=r"has no config\.json"):
        run(tmp_path)
    AutoConfig.for_model("t5").save_pretrained(tmp_path)
    with pytest.raises(StartError, match="cannot be served: it is an encoder-decoder"):
        run(tmp_path)


def test_importing_it_does_not_import_torch(pytestconfig):
    check = "import sys, tokenspool.commands.server.plan.command; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=pytestconfig.rootpath).returncode == 0


@pytest.mark.slow
def test_windowed_layers_count_only_their_window(run, tmp_path):
    gemma_4_31b = {
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_hidden_layers": 60,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "sliding_window": 1024,
        "dtype": "bfloat16",
    }
    AutoConfig.for_model("gemma4_text", **gemma_4_31b).save_pretrained(tmp_path)
    given = (tmp_path, "--memory", "80GiB", "--for", "gpu")
    answer = run(*given, "--json")
    windowed, best = answer["windowed_kv_bytes_per_token"], answer["recommended"]
    full = answer["kv_bytes_per_token"] - windowed
    assert (windowed, full, answer["window"]) == (50 * 16 * 512 * 2, 10 * 4 * 1024 * 2, 1024)
    assert best["kv_bytes"] // (4096 * (full + windowed)) == 3, "if all were kept"
    assert best["jobs"] == 10
    assert best["kv_bytes"] == best["kv_tokens"] * full + (10 * 1040 + 2048) * windowed
    assert best["total_bytes"] <= answer["budget_bytes"]
    assert run(*given, "--json", "--context", 131_072)["recommended"]["jobs"] == 1
    assert "819,200 of them only for the last 1,024" in run(*given)


def test_a_model_for_another_engine_is_refused_with_its_command(run, tmp_path):
    AutoConfig.for_model("mamba").save_pretrained(tmp_path)
    with pytest.raises(StartError, match="`up` serves it on an outside engine"):
        run(tmp_path)


def test_a_quantized_file_is_planned_at_its_own_size_and_for_a_cpu(run, tmp_path, monkeypatch):
    monkeypatch.setattr(footprint, "has_gpu", lambda: True)
    file = save_as_gguf(save_tiny_model(tmp_path), tmp_path / "m.gguf", lambda _: "Q4_0")
    planned = run(file, "--json")
    assert (planned["quantization"], planned["device"]) == ("Q4_0", "cpu")
    assert 0.8 < planned["weights_bytes"] / file.stat().st_size < 1
    with pytest.raises(StartError, match=r"only on a CPU.*outside engine"):
        run(file, "--for", "gpu")


def test_quantize_shrinks_the_weights_and_is_in_the_command(run, four_gb):
    plans = [
        run(four_gb, "--json", "--memory", "16GB", "--quantize", each) for each in ("int8", "int4")
    ]
    assert 2.1e9 < plans[0]["weights_bytes"] < 2.3e9
    assert 1.1e9 < plans[1]["weights_bytes"] < 1.4e9
    assert " --devices cpu " in plans[1]["recommended"]["command"]
    assert plans[1]["recommended"]["command"].endswith(" --quantize int4")
