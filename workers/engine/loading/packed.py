"""A checkpoint that is quantized already, as a source of weights."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tokenspool.errors import first_line
from tokenspool.workers.engine.loading.errors import NeedsOtherEngineError, UnsupportedModelError
from tokenspool.workers.engine.loading.schemes import Mxfp4, read_scheme
from tokenspool.workers.engine.loading.stored import Tensors, fill, name_in_model
from tokenspool.workers.engine.loading.weights import DenseCheckpoint
from tokenspool.workers.engine.memory.mapped import page_releaser
from tokenspool.workers.engine.models.experts import routers
from tokenspool.workers.engine.quantization.modules import Weight, stand_in
from tokenspool.workers.engine.quantization.weight import QuantizedRows, QuantizedWeight

# Each tool has its own name for the list of modules that it left in floats.
LEFT_OUT = ("ignore", "ignored_layers", "modules_to_not_convert")


class PackedCheckpoint:
    def __init__(self, folder: Path, config: Any):
        self._folder, self.config = folder, deepcopy(config)
        try:
            given = config.quantization_config
            self._scheme = read_scheme(given, config.model_type)
            names = [name for key in LEFT_OUT for name in given.get(key) or ()]
            self._left_out = {name_in_model(name, config) for name in names}
            self._patterns = [re.compile(name[3:]) for name in names if name.startswith("re:")]
        except (AttributeError, LookupError, TypeError, ValueError, re.error) as error:
            reason = f"{type(error).__name__}: {first_line(error)}"
            raise UnsupportedModelError(
                f"its quantization_config is unusable ({reason})"
            ) from error
        del self.config.quantization_config
        if isinstance(self._scheme, Mxfp4):
            # Where its config.json names no type, its other weights would take float32.
            self.config.dtype = config.dtype or torch.bfloat16
        self.quantization = self._scheme.name

    def outline(self, dtype: torch.dtype) -> Any:
        """Build the model as most such checkpoints are: only the layers' matrices are quantized."""
        model = DenseCheckpoint(self._folder, self.config).outline(dtype)
        floats = {model.lm_head, *routers(model)}
        for path, module in list(model.named_modules()):
            is_left_out = path in self._left_out or any(each.match(path) for each in self._patterns)
            if isinstance(module, nn.Linear) and module not in floats and not is_left_out:
                with _faults_named(path):
                    weight = self._scheme.outline(path, *module.weight.shape)
                if weight:
                    model.set_submodule(path, stand_in(module, weight, dtype))
        return model

    def read(self, dtype: torch.dtype, device: torch.device) -> Any:
        model = DenseCheckpoint(self._folder, self.config).outline(dtype)
        return fill(model, self._folder, dtype if device.type == "cpu" else None, self._matrix)

    def _matrix(self, path: str, tensors: Tensors, shape: tuple[int, ...]) -> Weight | None:
        if not self._scheme.is_quantized(tensors):
            return None
        with _faults_named(path):
            if len(shape) != 2:
                raise NeedsOtherEngineError("is quantized, and is no matrix")
            weight = self._scheme.read(tensors, shape[0], shape[1])
        if not isinstance(weight, QuantizedWeight):
            return weight
        release = page_releaser(*tensors.values())

        def read(start: int, stop: int) -> QuantizedRows:
            with _faults_named(path):
                rows = weight.read(start, stop)
            release()
            return rows

        return replace(weight, read=read)


@contextmanager
def _faults_named(path: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedModelError as error:
        raise type(error)(f"its {path} {error}") from error
