"""An embedding model or a reranker on a device: the model's forward pass, then its own head."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from tokenspool.errors import first_line
from tokenspool.tasks.jobs.spec import Pair
from tokenspool.workers.engine.kernels.cpu.bert import NativeBert, is_bert
from tokenspool.workers.engine.kernels.cpu.kernels import NativeKernels
from tokenspool.workers.engine.loading.errors import NeedsOtherEngineError, UnsupportedModelError
from tokenspool.workers.engine.loading.loader import (
    LoadOptions,
    choose_dtype,
    fastest_kernels,
    read_stored_config,
)
from tokenspool.workers.engine.loading.weights import quiet_transformers
from tokenspool.workers.engine.memory.devices import is_out_of_memory
from tokenspool.workers.engine.models.linears import pack_linear, unmap_checkpoint, watching_linears
from tokenspool.workers.pooling.head import Head
from tokenspool.workers.pooling.recipe import Recipe


class Pairs(NamedTuple):
    """What a reranker's tokenizer gives its model, beside the tokens."""

    has_types: bool
    padding: int | None


class Encoder:
    def __init__(self, folder: Path, recipe: Recipe, options: LoadOptions, pairs: Pairs | None):
        config, device = read_config(folder), options.device
        self.device, self.dtype = device, encoder_dtype(config, options.dtype, device)
        self.vocabulary_size: int = config.get_text_config().vocab_size
        if pairs and getattr(config, "pad_token_id", None) is None:
            # A decoder's head finds the last token by the padding's id.
            config.pad_token_id = pairs.padding
        self._padding = getattr(config, "pad_token_id", None) or 0
        self._has_types = bool(pairs and pairs.has_types)
        kernels = fastest_kernels(config, options, self.dtype) if device.type == "cpu" else None
        native = kernels if isinstance(kernels, NativeKernels) else None
        self.kernels = native.name if native else "plain"
        try:
            # Around the native linear layers all is float32, whatever their weights' type.
            dtype = torch.float32 if native else self.dtype
            self._model = _read_weights(folder, config, dtype, not recipe.pooling).to(device)
            self._head = Head(recipe, device)
            self.weights_bytes = self._model.num_parameters() * self.dtype.itemsize
            if native:
                self._use_native_layers(native)
            self.dimensions = self([[0]]).shape[1]
        except UnsupportedModelError:
            raise
        except Exception as error:
            raise UnsupportedModelError(f"it does not load: {first_line(error)}") from error

    def _use_native_layers(self, kernels: NativeKernels) -> None:
        if is_bert((base := self._model.base_model).config):
            base.forward = NativeBert(base, kernels)
        with watching_linears(self._model) as called:
            self([[0]])
        for layer in called:
            pack_linear(layer, kernels)
        unmap_checkpoint(self._model)

    @property
    def positions(self) -> int | None:
        """Return the most tokens that the model has positions for, if it has a limit."""
        count = getattr(self._model.config, "max_position_embeddings", None) or 0
        embeddings = getattr(self._model.base_model, "embeddings", None)
        table = getattr(embeddings, "position_embeddings", None)
        # RoBERTa and MPNet count positions from after the padding's id.
        unused = getattr(table, "padding_idx", None)
        return count - (0 if unused is None else unused + 1) if count > 0 else None

    @torch.inference_mode()
    def __call__(self, inputs: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """Embed lists of token ids, or score pairs. Too many at once raise MemoryError."""
        longest = max(map(len, inputs))
        rows = [[*each, *[self._padding] * (longest - len(each))] for each in inputs]
        try:
            tokens = torch.tensor(rows, device=self.device)
            lengths = torch.tensor(list(map(len, inputs)), device=self.device)
            places = torch.arange(longest, device=self.device)
            mask = places < lengths[:, None]
            given = {"input_ids": tokens, "attention_mask": mask.long()}
            if self._has_types:
                splits = [each.split if isinstance(each, Pair) else longest for each in inputs]
                is_second = places >= torch.tensor(splits, device=self.device)[:, None]
                given["token_type_ids"] = (is_second & mask).long()
            states = self._model(**given)[0]
            return self._head(states, mask).cpu().numpy()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise MemoryError(first_line(error)) from None
            raise


def read_config(folder: Path) -> Any:
    """Read a checkpoint's configuration, and refuse one that cannot be served."""
    if folder.is_file():
        raise NeedsOtherEngineError("it is an embedding model in GGUF")
    config = read_stored_config(folder)
    if getattr(config, "quantization_config", None):
        raise NeedsOtherEngineError("its weights are quantized")
    # On a general type, such as qwen2 or bert, such code changes the attention or the positions.
    # A type that only encodes, such as nomic_bert, is transformers' port of that very code.
    own_code = (getattr(config, "auto_map", None) or {}).get("AutoModel")
    if own_code and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise NeedsOtherEngineError(
            f"it has its own code in place of transformers' '{config.model_type}' ({own_code},"
            " under auto_map in config.json)"
        )
    config.use_cache = False
    return config


def encoder_dtype(config: Any, name: str, device: torch.device) -> torch.dtype:
    # A vector loses its last digits in 16 bits.
    is_usual_on_cpu = name == "auto" and device.type == "cpu"
    return torch.float32 if is_usual_on_cpu else choose_dtype(config, name, device)


def count_weights_bytes(config: Any, dtype: torch.dtype) -> int:
    with torch.device("meta"):
        model = _architecture(config).from_config(config)
    return int(sum(each.numel() for each in model.parameters()) * dtype.itemsize)


def _architecture(config: Any) -> Any:
    # Of T5 and its like, this is the encoder alone.
    has_encoder = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    return transformers.AutoModelForTextEncoding if has_encoder else transformers.AutoModel


def _read_weights(folder: Path, config: Any, dtype: torch.dtype, with_head: bool) -> Any:
    architecture = (
        transformers.AutoModelForSequenceClassification if with_head else _architecture(config)
    )
    with quiet_transformers():
        model, report = architecture.from_pretrained(
            folder, config=config, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    # BERT's own pooler has no part in a vector, and many checkpoints leave it out.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise UnsupportedModelError(f"it lacks {len(missing)} weights, such as {missing[0]}")
    return model.eval().requires_grad_(False)
