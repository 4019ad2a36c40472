"""Tiny checkpoints and their rigs, each made once."""

import gc
from functools import cache
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from tests.tiny_models import save_tiny_model
from tests.workers.engine.rig import Reference, Rig

WINDOW = {"sliding_window": 20}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
GEMMA_2 = {
    "attn_logit_softcapping": 8.0,
    "final_logit_softcapping": 6.0,
    "query_pre_attn_scalar": 12,
    "seed": 1,
    **WINDOW,
}
GEMMA_3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
}
# As in Phi-4-mini, three quarters of a head turn.
PHI_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.2, 1.5, 2.0, 2.5, 3.0],
    "long_factor": [9.0] * 6,
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}
REAL_MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite-3.1": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
# What a name needs beyond its family's defaults.
VARIANTS = {
    "llama3": {
        "family": "llama",
        "rope_parameters": LLAMA_3_ROPE,
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1, **WINDOW},
    "qwen3": {"head_dim": 24},
    "mistral": WINDOW,
    "gemma2": GEMMA_2,
    # The fused pass lacks this activation.
    "unfused_gemma2": {"family": "gemma2", "hidden_activation": "gelu", **GEMMA_2},
    # transformers' Gemma 3 ignores the attention's softcap.
    "gemma3_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": GEMMA_3_ROPE,
        "head_dim": 24,
        **GEMMA_2,
    },
    "phi3": {"rope_parameters": PHI_ROPE, "original_max_position_embeddings": 512, **WINDOW},
    "granite": GRANITE,
    "smollm3": {"no_rope_layers": [1, 0], "use_sliding_window": True, **WINDOW},
    "mixtral": WINDOW,
    "qwen2_moe": {"use_sliding_window": True, **WINDOW},
    # Its second layer has experts, and the other three are dense.
    "qwen3_moe": {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "granitemoe": {"tie_word_embeddings": True, **GRANITE},
    "granitemoeshared": GRANITE,
    "gpt_oss": WINDOW,
    "unfused_gpt_oss": {"family": "gpt_oss", "swiglu_limit": 6.0, **WINDOW},
    # As in the real ones, its two kinds of layer have KV of different shapes.
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 0,
        **WINDOW,
    },
    "padded": {"family": "llama", "vocab_size": 400},
}


@pytest.fixture(scope="session", autouse=True)
def _spare_the_processor():
    # On tensors this small, more threads only spin.
    torch.set_num_threads(1)
    # Each load collects garbage, which would walk all of torch and transformers every time.
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @cache
    def folder_of(name: str) -> Path:
        if name in REAL_MODELS:
            return _download(REAL_MODELS[name])
        options = {"family": name} | VARIANTS.get(name, {})
        return save_tiny_model(tmp_path_factory.mktemp(name), **options)

    return folder_of


@pytest.fixture(scope="session")
def reference_of(checkpoint):
    return cache(lambda name: Reference(checkpoint(name)))


@pytest.fixture(scope="session")
def rig_of(checkpoint):
    """A tiny model in float32. Tests share it, so they change it only through `monkeypatch`."""
    load = cache(lambda name, kernels: Rig(checkpoint(name), kernels))
    return lambda name, kernels="auto": load(name, kernels)


@pytest.fixture(scope="session")
def rig(rig_of):
    """The tiny Llama, on the kernels that a worker would choose."""
    return rig_of("llama")


def _download(name: str) -> Path:
    files = ["*.json", "model.safetensors"]
    try:
        cached = Path(snapshot_download(name, allow_patterns=files, local_files_only=True))
        if (cached / "model.safetensors").exists():
            return cached
    except LocalEntryNotFoundError:
        pass
    return Path(snapshot_download(name, allow_patterns=files))
