"""An embedding model on a device: transformers' forward pass, then the model's own head."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_TEXT_ENCODING_MAPPING,
    AutoModel,
    AutoModelForTextEncoding,
)

from tokenspool.errors import first_line
from tokenspool.workers.engine.loading.errors import NeedsOtherEngineError, UnsupportedModelError
from tokenspool.workers.engine.loading.loader import choose_dtype, read_stored_config
from tokenspool.workers.engine.loading.weights import quiet_transformers
from tokenspool.workers.engine.memory.devices import is_out_of_memory
from tokenspool.workers.pooling.head import Head
from tokenspool.workers.pooling.recipe import Recipe


class Encoder:
    def __init__(self, folder: Path, recipe: Recipe, device: torch.device, dtype: str = "auto"):
        config = read_config(folder)
        self.device, self.dtype = device, encoder_dtype(config, dtype, device)
        self.vocabulary_size: int = config.get_text_config().vocab_size
        self._padding = getattr(config, "pad_token_id", None) or 0
        try:
            self._model = _read_weights(folder, config, self.dtype).to(device)
            self._head = Head(recipe, device)
            self.dimensions = self([[0]]).shape[1]
        except UnsupportedModelError:
            raise
        except Exception as error:
            raise UnsupportedModelError(f"it does not load: {first_line(error)}") from error
        self.weights_bytes = sum(each.nbytes for each in self._model.parameters())

    @property
    def positions(self) -> int | None:
        """Return the most tokens that the model has positions for, if it has a limit."""
        count = getattr(self._model.config, "max_position_embeddings", None) or 0
        table = getattr(getattr(self._model, "embeddings", None), "position_embeddings", None)
        # RoBERTa and MPNet count positions from after the padding's id.
        unused = getattr(table, "padding_idx", None)
        return count - (0 if unused is None else unused + 1) if count > 0 else None

    @torch.inference_mode()
    def __call__(self, inputs: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """Embed lists of token ids. It raises MemoryError if they are too many at once."""
        longest = max(map(len, inputs))
        rows = [[*each, *[self._padding] * (longest - len(each))] for each in inputs]
        try:
            tokens = torch.tensor(rows, device=self.device)
            lengths = torch.tensor(list(map(len, inputs)), device=self.device)
            mask = torch.arange(longest, device=self.device) < lengths[:, None]
            states = self._model(input_ids=tokens, attention_mask=mask.long())[0]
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
    if own_code and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise NeedsOtherEngineError(
            f"it has its own code in place of transformers' '{config.model_type}' ({own_code},"
            " under auto_map in config.json)"
        )
    config.use_cache = False
    return config


def encoder_dtype(config: Any, name: str, device: torch.device) -> torch.dtype:
    # Few CPUs are faster in 16 bits, and a vector loses its last digits in them.
    is_usual_on_cpu = name == "auto" and device.type == "cpu"
    return torch.float32 if is_usual_on_cpu else choose_dtype(config, name, device)


def count_weights_bytes(config: Any, dtype: torch.dtype) -> int:
    with torch.device("meta"):
        model = _architecture(config).from_config(config)
    return int(sum(each.numel() for each in model.parameters()) * dtype.itemsize)


def _architecture(config: Any) -> Any:
    # Of T5 and its like, this is the encoder alone.
    has_encoder = type(config) in MODEL_FOR_TEXT_ENCODING_MAPPING
    return AutoModelForTextEncoding if has_encoder else AutoModel


def _read_weights(folder: Path, config: Any, dtype: torch.dtype) -> Any:
    with quiet_transformers():
        model, report = _architecture(config).from_pretrained(
            folder, config=config, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    # BERT's own pooler has no part in a vector, and many checkpoints leave it out.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise UnsupportedModelError(f"it lacks {len(missing)} weights, such as {missing[0]}")
    return model.eval().requires_grad_(False)
