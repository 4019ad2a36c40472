"""Tiny models through loader, self-check and engine on the Triton kernels."""

import random
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.tiny_models import save_tiny_model
from tests.workers.engine.rig import KERNEL_DIR, Rig, drain, random_prompt, tokens_of
from tests.workers.engine.test_drafts import cases_for, run_with_takeovers, seen
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.engine.drafts.speculator import Speculation
from tokenspool.workers.engine.kernels.cuda import attention, pointwise, products
from tokenspool.workers.engine.kernels.cuda import kernels as triton_kernels
from tokenspool.workers.engine.kernels.cuda.kernels import TritonKernels
from tokenspool.workers.engine.kernels.interface import Activation
from tokenspool.workers.engine.loading import exactness, loader, selfcheck
from tokenspool.workers.engine.loading.errors import UnsupportedModelError
from tokenspool.workers.engine.loading.loader import LoadOptions, load
from tokenspool.workers.engine.memory.sizing import size_engine
from tokenspool.workers.engine.models.families import FAMILIES

# The random numbers wrap around on purpose, and rows of padding compute on anything.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BASE = JobSpec(random_prompt(15), 4)
SPECS = [
    BASE,
    replace(BASE, prompt=[7], temperature=1.0, top_p=0.8, top_k=30, repetition_penalty=1.3),
    replace(BASE, prompt=[9, 8], max_tokens=3, grammar="start: /[a-z]+/", logprobs=2),
]
# The interpreter runs a grid's programs one by one, so heads and layers are few.
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(autouse=True)
def _small_grids(monkeypatch, device):
    if device.type == "cpu":
        monkeypatch.setattr(exactness, "TRIALS", [exactness.Trial(3, 4)])
        monkeypatch.setattr(selfcheck, "GPU_LENGTHS", (6, 5, 7))


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("one"), num_hidden_layers=1, **SMALL)


def try_with_graphs(monkeypatch, *recorders):
    """What the loader tries on a GPU."""
    makers = [partial(TritonKernels, dtype=torch.float32, recorder=each) for each in recorders]
    monkeypatch.setattr(loader, "_triton_kernels", lambda *_, **__: makers)


def tokens(rig: Rig) -> list[list[int]]:
    return [tokens_of(outputs) for outputs in rig.together(SPECS, rig.engine(64, 12))]


@pytest.mark.slow
def test_the_fused_pass_with_graphs_and_overlap_gives_the_plain_tokens(
    tmp_path, device, recorder, monkeypatch
):
    folder = save_tiny_model(tmp_path, "qwen3", **SMALL)
    try_with_graphs(monkeypatch, recorder)
    rig = Rig(folder, "triton", device=device)
    assert rig.model.kernels.name == "triton with graphs"
    assert recorder.replays == 3, "the self-check covers the graphs"
    assert tokens(rig) == tokens(Rig(folder, "plain"))
    assert recorder.replays > 4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "phi3"])
def test_another_family_passes_the_self_check_with_graphs(
    checkpoint, device, recorder, monkeypatch, family
):
    try_with_graphs(monkeypatch, recorder)
    model = Rig(checkpoint(family), "triton", device=device).model
    assert (model.name, model.kernels.name, recorder.replays) == ("fused", "triton with graphs", 3)


@pytest.mark.slow
def test_the_general_pass_gives_the_plain_tokens(tmp_path, device):
    variants = {"attn_logit_softcapping": 2.0, "sliding_window": 8, "hidden_activation": "gelu"}
    folder = save_tiny_model(tmp_path, "gemma2", **SMALL | variants)
    rig = Rig(folder, "triton", device=device)
    assert (rig.model.name, rig.model.kernels.name) == ("transformers", "triton")
    assert tokens(rig) == tokens(Rig(folder, "plain"))


def test_a_graph_that_replays_wrongly_gives_way_to_the_kernels_alone(
    one_layer, device, monkeypatch, caplog
):
    try_with_graphs(monkeypatch, lambda device: lambda run: lambda: None, None)
    assert Rig(one_layer, "triton", device=device).model.kernels.name == "triton"
    assert "failed on the triton with graphs kernels: some of its values are missing" in caplog.text


def test_float16_passes_with_graphs_and_a_scale_that_is_a_tenth_off_does_not(
    one_layer, device, recorder, monkeypatch
):
    makers = [partial(TritonKernels, dtype=torch.float16, recorder=recorder)]
    monkeypatch.setattr(loader, "_triton_kernels", lambda *_, **__: makers)
    assert Rig(one_layer, "triton", "float16", device).model.kernels.name == "triton with graphs"

    def scaled(q, keys, values, work, options, sound=attention.attend):
        return sound(q, keys, values, work, replace(options, scale=options.scale * 1.1))

    monkeypatch.setattr(attention, "attend", scaled)
    assert Rig(one_layer, "triton", "float16", device).model.kernels.name == "plain torch"


def with_gelu(product, activation, dtype, sound=pointwise.activate):
    return sound(product, activation and Activation.GELU_TANH, dtype)


@pytest.mark.parametrize(
    ("name", "broken", "reason"),
    [
        ("pointwise.activate", with_gelu, "its layer 0 differs"),
        ("pointwise.activate", lambda *_: 1 / 0, "ZeroDivisionError"),
        ("kernels.sample", lambda logits, params: logits.argmax(1), "it samples the tokens"),
    ],
)
def test_a_broken_kernel_gives_way_to_plain_torch(
    one_layer, device, monkeypatch, caplog, name, broken, reason
):
    monkeypatch.setattr(f"tokenspool.workers.engine.kernels.cuda.{name}", broken)
    assert Rig(one_layer, "triton", device=device).model.kernels.name == "plain torch"
    assert f"failed on the triton kernels: {reason}" in caplog.text


def test_without_triton_plain_torch_serves_with_a_warning(one_layer, device, monkeypatch, caplog):
    monkeypatch.delitem(sys.modules, triton_kernels.__name__)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert Rig(one_layer, "triton", device=device).model.kernels.name == "plain torch"
    assert "triton does not import" in caplog.text


def test_triton_on_a_cpu_is_refused_unless_it_is_interpreted(one_layer, monkeypatch):
    monkeypatch.setattr(triton_kernels, "is_interpreted", lambda: False)
    with pytest.raises(UnsupportedModelError, match="needs a GPU, or TRITON_INTERPRET=1"):
        Rig(one_layer, "triton")


def test_without_python_s_headers_plain_torch_serves_with_the_cure(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(triton_kernels, "is_interpreted", lambda: False)
    monkeypatch.setattr("sysconfig.get_paths", lambda scheme: {"include": str(tmp_path)})
    for name in ("CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    assert loader._triton_kernels(True, torch.float16, graphs=True) == []
    (warning,) = caplog.messages
    assert f"no Python.h in {tmp_path}; install Python's headers (python3." in warning
    (tmp_path / "Python.h").touch()
    assert len(loader._triton_kernels(True, torch.float16, graphs=True)) == 2
    monkeypatch.setenv("CC", "no-such-compiler")
    assert loader._triton_kernels(True, torch.float16, graphs=True) == []
    assert "no no-such-compiler; install gcc" in caplog.text


@pytest.mark.gpu
def test_a_gpu_takes_the_kernels_and_graphs_by_itself(checkpoint, device, dtype):
    rig = Rig(checkpoint("qwen3"), dtype=str(dtype).removeprefix("torch."), device=device)
    assert rig.model.kernels.name == "triton with graphs"


@pytest.mark.gpu
def test_a_step_waits_for_the_gpu_only_to_read_its_tokens(checkpoint, device):
    """torch's check sees copies and stream waits, and not the one event that a step waits on."""
    rig = Rig(checkpoint("llama"), device=device)
    specs = [replace(spec, max_tokens=20, min_tokens=5, logit_bias={9: 1.0}) for spec in SPECS]
    engine = rig.engine()
    for key, spec in enumerate(specs):
        engine.add(rig.job(key, spec))
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = drain(engine)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(tokens_of(results)) > 40


@pytest.mark.gpu
def test_a_full_batch_stays_within_the_memory_that_was_measured(checkpoint, device):
    rig = Rig(checkpoint("llama"), device=device)
    fraction = 2**31 / torch.cuda.mem_get_info(device)[1]
    sizing = size_engine(
        rig.loaded, memory_fraction=fraction, kv_tokens=None, concurrency=None, step_tokens=None
    )
    assert sizing.concurrency == 256
    torch.cuda.reset_peak_memory_stats(device)
    specs = [JobSpec(random_prompt(40, seed), 20, temperature=1.0) for seed in range(256)]
    results = rig.together(specs, rig.engine(sizing.kv_tokens, sizing.step_tokens))
    assert all(map(tokens_of, results))
    assert sizing.kv_bytes < torch.cuda.max_memory_reserved(device) < sizing.splits[0].budget


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("name", ["llama3", "gemma2"])
def test_a_model_over_two_gpus_gives_the_same_tokens(checkpoint, device, name):
    rig = Rig(checkpoint(name), "plain")
    expected = tokens(rig)
    options = LoadOptions(device, KERNEL_DIR, more_devices=(torch.device("cuda:1"),))
    rig.model = load(rig.folder, options).model
    assert rig.model.kernels.name.startswith("triton")
    assert tokens(rig) == expected


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3_text", "cohere2"])
def test_windowed_layers_read_their_own_pages(tmp_path, device, recorder, monkeypatch, family):
    layers = {"layer_types": ["sliding_attention", "full_attention"]}
    folder = save_tiny_model(tmp_path, family, sliding_window=8, **SMALL | layers)
    try_with_graphs(monkeypatch, recorder)
    spec = JobSpec(random_prompt(46), 5, logprobs=0)
    rig = Rig(folder, "triton", device=device)
    assert rig.model.kernels.name.startswith("triton")
    ours = rig.alone(spec, rig.engine(64, 24, window_tokens=32))
    for output, expected in zip(ours, Rig(folder, "plain").alone(spec), strict=True):
        assert output.token == expected.token
        assert output.logprobs.logprob == pytest.approx(expected.logprobs.logprob, abs=1e-3)
    assert (recorder.replays > 1) == (family == "gemma3_text")


def load_exactly(folder, device, dtype="float32"):
    return exactness.load_exactly(
        partial(load, folder, LoadOptions(device, KERNEL_DIR, dtype, "triton"))
    )


@pytest.mark.slow
def test_a_model_is_loaded_again_without_cublas_if_its_bits_change_only_in_the_whole(
    one_layer, device, recorder, monkeypatch, caplog
):
    try_with_graphs(monkeypatch, recorder)
    monkeypatch.setattr(products.Products, "_try_cublas", lambda *_: True)
    monkeypatch.setattr(torch, "mm", lambda x, weight: x @ weight * (1 + len(x) * 1e-7))
    loaded = load_exactly(one_layer, device)
    assert (loaded.model.kernels.name, loaded.is_exact) == ("triton with graphs", True)
    assert "loading it again with Triton's product" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_every_fused_family_is_exact_on_a_gpu(checkpoint, device, family):
    loaded = load_exactly(checkpoint(family), device, "bfloat16")
    assert (loaded.model.kernels.name, loaded.is_exact) == ("triton with graphs", True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3", "gemma2", "qwen2_moe"])
def test_any_mix_of_jobs_with_drafts_and_takeovers_gives_what_each_gives_alone(
    checkpoint, device, name
):
    rig, dice = Rig(checkpoint(name), dtype="bfloat16", device=device), random.Random(0)
    cases = cases_for(rig, dice, 24)
    # Beside a tiny model's real steps, no draft would repay the wait for the host.
    engine = rig.engine(160, 40, window_tokens=112, speculation=Speculation(step_seconds={1: 1.0}))
    outputs, takeovers = run_with_takeovers(rig, engine, [spec for spec, _ in cases], dice)
    assert [seen(outputs[key]) for key in range(24)] == [seen(each) for _, each in cases]
    assert takeovers
    assert engine.speculator.accepted


@pytest.mark.gpu
def test_after_the_warm_up_no_step_records_a_graph(checkpoint, device, monkeypatch):
    rig = Rig(checkpoint("llama"), dtype="bfloat16", device=device)
    engine = rig.engine(8192, 600, warms_up=True, speculation=Speculation())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)
    specs = [JobSpec(random_prompt(n + 1, n), n % 30 + 1) for n in range(0, 200, 3)]
    assert all(map(tokens_of, rig.together(specs, engine)))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "quantize"), [("qwen2_moe", "fp8"), ("gpt_oss", "")])
def test_a_mixture_passes_the_self_check_and_is_exact(tmp_path, device, family, quantize):
    on_gpu = device.type == "cuda"
    if quantize and on_gpu and torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("needs a GPU with FP8")
    # With one layer in bfloat16, a single row's rounding would be a third of a step's evidence.
    layers, dtype = (4, "bfloat16") if on_gpu else (1, "float16")
    save_tiny_model(tmp_path, family, num_hidden_layers=layers, head_dim=32, **SMALL)
    options = LoadOptions(device, KERNEL_DIR, dtype, "triton", quantize=quantize)
    loaded = exactness.load_exactly(partial(load, tmp_path, options))
    assert loaded.model.kernels.name.startswith("triton")
    assert loaded.is_exact
