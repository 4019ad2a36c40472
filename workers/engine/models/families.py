"""The families of the fused forward pass, each as its differences from Llama."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tokenspool.workers.engine.kernels.interface import Activation

ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "gelu_new": Activation.GELU_TANH,
    "clamped_silu": Activation.CLAMPED_SILU,
}
# From the names in published checkpoints to those of transformers' modules, with split experts.
MIXTRAL_NAMES = (
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.w1\b", ".gate_proj"),
    (r"\.w2\b", ".down_proj"),
    (r"\.w3\b", ".up_proj"),
)
GRANITE_NAMES = (
    (r"moe\.input_linear\.weight$", "moe.experts.gate_up_proj"),
    (r"moe\.output_linear\.weight$", "moe.experts.down_proj"),
    (r"\.router\.layer\b", ".router"),
)


class MlpNames(NamedTuple):
    """The paths of a gated MLP's matrices, within a layer."""

    gate_up: tuple[str, ...]
    down: str


def mlp_at(path: str) -> MlpNames:
    return MlpNames((f"{path}.gate_proj", f"{path}.up_proj"), f"{path}.down_proj")


@dataclass(frozen=True)
class MixtureNames:
    """The paths of a mixture's parts, within a layer. A layer without experts has a dense MLP."""

    renormalizes: bool = True
    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    shared: MlpNames | None = None
    shared_gate: str | None = None
    # The stacks have a column for each output, and those of the gate and of up take turns.
    interleaved: bool = False
    renamed: tuple[tuple[str, str], ...] = ()

    def expert(self, number: int) -> MlpNames:
        return mlp_at(f"{self.experts}.{number}")


USUAL_MLP = mlp_at("mlp")


@dataclass(frozen=True)
class Family:
    """What a transformers model computes, and its names for a layer's modules.

    Sizes, biases, head norms and RoPE's frequencies are read from the modules themselves.
    """

    activation: str
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    mlp: MlpNames = USUAL_MLP
    mixture: MixtureNames | None = None
    mlp_norm: str = "post_attention_layernorm"
    attention_output_norm: str | None = None
    mlp_output_norm: str | None = None
    norm_offset: float = 0.0  # a norm multiplies by its weight plus this
    has_windows: bool = False  # if not, a sliding_window in config.json means nothing
    rope_by_layer_type: bool = False
    rope_sections: Sequence[int] = ()  # how many frequencies follow time, lines and columns
    layers_without_rope: Sequence[int] = ()
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    attention_softcap: float | None = None
    logit_softcap: float | None = None


def _gemma(config: Any, activation: str) -> Family:
    return Family(activation, norm_offset=1.0, embedding_scale=config.hidden_size**0.5)


def _later_gemma(config: Any, **differences: Any) -> Family:
    return replace(
        _gemma(config, config.hidden_activation),
        attention_output_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        mlp_output_norm="post_feedforward_layernorm",
        has_windows=True,
        logit_softcap=config.final_logit_softcapping,
        **differences,
    )


def _granite(config: Any, mixture: MixtureNames | None = None) -> Family:
    return Family(
        config.hidden_act,
        mixture=mixture,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def _granite_moe(config: Any, has_shared: bool) -> Family:
    shared = MlpNames(("shared_mlp.input_linear",), "shared_mlp.output_linear")
    mixture = MixtureNames(
        router="block_sparse_moe.router",
        experts="block_sparse_moe.experts",
        shared=shared if has_shared else None,
        renamed=GRANITE_NAMES,
    )
    return _granite(config, mixture)


def _qwen_moe(config: Any, **shared: Any) -> Family:
    mixture = MixtureNames(config.norm_topk_prob, **shared)
    return Family(config.hidden_act, mixture=mixture, has_windows=True)


def _olmoe(config: Any) -> Family | None:
    family = Family(config.hidden_act, mixture=MixtureNames(config.norm_topk_prob))
    return family if config.clip_qkv is None else None


def _gpt_oss(config: Any) -> Family | None:
    mixture = MixtureNames(router="mlp.router", interleaved=True)
    is_usual = (config.swiglu_alpha, config.swiglu_limit) == (1.702, 7)
    return Family("clamped_silu", mixture=mixture, has_windows=True) if is_usual else None


# From a config's model_type to the function that describes it.
FAMILIES: dict[str, Callable[[Any], Family | None]] = {
    "llama": lambda config: Family(config.hidden_act),
    "mistral": lambda config: Family(config.hidden_act, has_windows=True),
    "qwen2": lambda config: Family(
        config.hidden_act, has_windows=True, rope_sections=getattr(config, "mrope_section", ())
    ),
    "qwen3": lambda config: Family(config.hidden_act, has_windows=True),
    "gemma": lambda config: _gemma(config, config.hidden_act),
    "gemma2": lambda config: _later_gemma(config, attention_softcap=config.attn_logit_softcapping),
    "gemma3_text": lambda config: _later_gemma(config, rope_by_layer_type=True),
    "phi3": lambda config: Family(
        config.hidden_act,
        qkv=("qkv_proj",),
        mlp=MlpNames(("mlp.gate_up_proj",), "mlp.down_proj"),
        has_windows=True,
    ),
    "granite": _granite,
    "smollm3": lambda config: Family(
        config.hidden_act,
        has_windows=True,
        layers_without_rope=[i for i, has_rope in enumerate(config.no_rope_layers) if not has_rope],
    ),
    "mixtral": lambda config: Family(
        config.hidden_act, mixture=MixtureNames(renamed=MIXTRAL_NAMES), has_windows=True
    ),
    "qwen2_moe": lambda config: _qwen_moe(
        config, shared=mlp_at("mlp.shared_expert"), shared_gate="mlp.shared_expert_gate"
    ),
    "qwen3_moe": _qwen_moe,
    "granitemoe": lambda config: _granite_moe(config, has_shared=False),
    "granitemoeshared": lambda config: _granite_moe(config, config.shared_intermediate_size > 0),
    "olmoe": _olmoe,
    "gpt_oss": _gpt_oss,
}


def family_of(config: Any) -> Family | None:
    """Describe a model, or return None if the fused forward pass cannot compute it."""
    if config.model_type not in FAMILIES or getattr(config, "use_bidirectional_attention", False):
        return None
    family = FAMILIES[config.model_type](config)
    return family if family and family.activation in ACTIVATIONS else None


def mixture_of(config: Any) -> MixtureNames | None:
    family = family_of(config)
    return family.mixture if family else None
