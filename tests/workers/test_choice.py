"""Which engine `--engine auto` takes. The folders have no weights, so no choice reads any."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from tests.tiny_gguf import save_as_gguf
from tests.tiny_models import save_tiny_adapter
from tokenspool.errors import StartError
from tokenspool.tasks.config.engine_address import parse_adapter
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.workers.choice import choose_after_refusal, choose_engine
from tokenspool.workers.engine.loading import opening
from tokenspool.workers.engine.loading.selfcheck import SelfCheck

LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
BITS_AND_BYTES = {"quantization_config": {"quant_method": "bitsandbytes"}}
CONFIGS = {
    "fused": ("llama", {}),
    "slow": ("gpt2", {}),
    "hybrid": ("falcon_h1", {}),
    "encoder": ("bert", {}),
    "quantized encoder": ("bert", BITS_AND_BYTES),
    "bitsandbytes": ("llama", BITS_AND_BYTES),
    "awq": ("llama", {"quantization_config": {"quant_method": "awq"}}),
    "longrope": ("phi3", {"max_position_embeddings": 131_072, "rope_parameters": LONGROPE}),
}


@pytest.fixture
def choose(tiny_model, tmp_path, monkeypatch):
    """It chooses on a machine with one GPU, and with vLLM only if that is asked for."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)

    def choose(kind, has_vllm=False, kept=None, as_adapter=False, **options):
        files = tmp_path / "model"
        if kind in CONFIGS:
            AutoConfig.for_model(CONFIGS[kind][0], **CONFIGS[kind][1]).save_pretrained(files)
        elif kind == "unknown":
            files.mkdir()
            (files / "config.json").write_text(json.dumps({"model_type": "brand_new"}))
        else:
            files = save_as_gguf(tiny_model, tmp_path / "m.gguf", lambda _: kind)
        if as_adapter:
            files = save_tiny_adapter(tmp_path / "lora", files)
        if has_vllm:
            (tmp_path / "vllm").touch(0o755)
        settings = WorkerSettings(model=str(files), **{"device": "cpu"} | options)
        return choose_engine(settings, files, kept)

    return choose


@pytest.mark.parametrize(
    ("kind", "given", "engine", "reason"),
    [
        ("fused", {"has_vllm": True}, "builtin", "made for"),
        ("fused", {"device": "0"}, "builtin", "made for"),
        ("Q8_0", {}, "builtin", "made for"),
        ("awq", {}, "builtin", "made for"),
        ("encoder", {"task": "embed", "has_vllm": True}, "builtin", "made for"),
        ("longrope", {}, "builtin", "made for"),
        ("slow", {}, "builtin", "vllm is not installed; 'gpt2' has no fused"),
        ("slow", {"has_vllm": True}, "vllm", "it is installed and 'gpt2' has no fused"),
        ("slow", {"has_vllm": True, "kernels": "plain"}, "builtin", "--kernels needs it"),
        ("slow", {"has_vllm": True, "kv_tokens": 64}, "builtin", "--kv-tokens needs it"),
        ("slow", {"has_vllm": True, "kept": "builtin"}, "builtin", "still open"),
        ("hybrid", {}, "vllm", "state-space"),
        ("hybrid", {"kept": "builtin"}, "vllm", "state-space"),
        ("unknown", {}, "vllm", "has no code for it"),
        ("awq", {"device": "0"}, "vllm", "only on a CPU"),
        ("longrope", {"context": 8192}, "vllm", "short LongRoPE context"),
        ("quantized encoder", {"task": "embed"}, "vllm", "quantized"),
        ("Q8_0", {"device": "0", "kv_tokens": 64}, "llama-server", "only on a CPU"),
        ("Q8_0", {"task": "embed"}, "llama-server", "embedding model in GGUF"),
        ("Q8_0", {"engine_args": "--mlock"}, "llama-server", "--engine-args needs it"),
        ("Q8_0", {"kept": "llama-server"}, "llama-server", "still open"),
        ("fused", {"kept": "llama-server"}, "builtin", "made for"),
        ("fused", {"adapter": ("a=b",)}, "vllm", "--adapter needs it"),
    ],
)
def test_each_kind_of_model_gets_its_engine_with_the_reason(choose, kind, given, engine, reason):
    choice = choose(kind, **given)
    assert choice.settings.engine == engine
    assert reason in str(choice)
    assert choice.is_optional == ("it is installed" in reason)


@pytest.mark.parametrize(
    ("kind", "given", "cause"),
    [
        ("encoder", {}, "serves only with --task embed$"),
        ("fused", {"context": 10**7}, r"beyond the model's \d+$"),
        ("hybrid", {"engine": "builtin"}, "; without --engine builtin, vllm takes it"),
        ("hybrid", {"draft_model": "m", "kv_tokens": 64}, "without --draft-model and --kv-tokens,"),
        ("slow", {"quantize": "int8"}, "no fused forward pass; leave it out$"),
        ("fused", {"quantize": "int4", "device": "0"}, r"\(--devices cpu\); leave it out$"),
        ("Q8_0", {"device": "0", "kept": "builtin"}, "open jobs can run on no other engine"),
    ],
)
def test_no_engine_is_taken_that_would_drop_an_option_or_a_job(choose, kind, given, cause):
    with pytest.raises(StartError, match=cause):
        choose(kind, **given)


def test_an_adapter_of_a_refused_base_keeps_its_name_on_vllm(choose, tmp_path):
    settings = choose("bitsandbytes", as_adapter=True).settings
    assert (settings.engine, settings.model) == ("vllm", str(tmp_path / "model"))
    assert settings.served_names == [str(tmp_path / "lora")]
    assert parse_adapter(*settings.adapter) == f"{tmp_path}/lora={tmp_path}/lora"


def test_a_failed_self_check_goes_to_vllm_unless_float16_is_at_fault(tiny_model, monkeypatch):
    settings = WorkerSettings(model=str(tiny_model), device="cpu", kernels="plain")

    def after_loading(**options):
        with pytest.raises(StartError) as refusal:
            opening.prepare_model(
                tiny_model, replace(settings, **options), [torch.device("cpu")], 1
            )
        return choose_after_refusal(replace(settings, kernels="auto"), tiny_model, refusal.value)

    monkeypatch.setattr("gc.collect", lambda: 0)
    monkeypatch.setattr(SelfCheck, "_judge", lambda *_: "layer 1 differs")
    assert "vllm for" in str(choice := after_loading())
    assert "layer 1 differs" in choice.reason
    monkeypatch.setattr(torch.Tensor, "isfinite", lambda self: torch.zeros_like(self, dtype=bool))
    with pytest.raises(StartError, match="use --dtype float32"):
        after_loading(dtype="float16")
