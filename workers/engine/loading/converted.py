"""Checkpoints that are quantized as they are loaded, a run of rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from tokenspool.workers.engine.kernels.cpu.search import NativeSearch
from tokenspool.workers.engine.loading.adapter import Adapter
from tokenspool.workers.engine.loading.checkpoint import Checkpoint
from tokenspool.workers.engine.loading.errors import UnsupportedModelError
from tokenspool.workers.engine.memory.devices import return_free_blocks
from tokenspool.workers.engine.memory.mapped import page_releaser
from tokenspool.workers.engine.models.experts import routers
from tokenspool.workers.engine.models.families import Family, family_of
from tokenspool.workers.engine.models.meta import META
from tokenspool.workers.engine.quantization import fp8, recipes
from tokenspool.workers.engine.quantization.held import HeldMatrix
from tokenspool.workers.engine.quantization.modules import QuantizedLinear, shape_of, stand_in
from tokenspool.workers.engine.quantization.weight import Format, QuantizedWeight, rows_per_read

EMBEDDING = "model.embed_tokens"
# Half of float16's largest value, which leaves its scales and minimums room.
MAX_WEIGHT = 2.0**15
# A GPU multiplies in FP8 only where both of a matrix's sizes are multiples of this.
FP8_MULTIPLE = 16


@dataclass(frozen=True)
class ConvertedCheckpoint:
    """A matrix that is stored in no more bits than the recipe would give it stays as it is."""

    stored: Checkpoint
    quantization: str  # int8 or int4
    adapter: Adapter | None  # merged into each matrix just before that is quantized
    open_search: Callable[[], NativeSearch]  # called only for fewer than 8 bits

    @property
    def config(self) -> Any:
        return self.stored.config

    def outline(self, dtype: torch.dtype) -> Any:
        model = self.stored.outline(dtype)
        if self.adapter:
            self.adapter.merge_into(model)
        is_tied, floats = _is_tied(model), set(routers(model))
        for path, module in list(model.named_modules()):
            is_matrix = isinstance(module, nn.Linear | nn.Embedding) or _is_quantized(module)
            if is_matrix and module not in floats and (form := self._format(model, path)):
                weight = HeldMatrix(form, *_shape(module)).weight()
                model.set_submodule(path, stand_in(module, weight, dtype))
        if is_tied:
            _tie(model, dtype)
        return model

    def read(self, dtype: torch.dtype, device: torch.device) -> Any:
        model = self.stored.read(dtype, META)
        # Machines add in different orders, which in float32 would tip a weight's last bit.
        merges = self.adapter.merges(model, torch.float64) if self.adapter else {}
        search = cache(self.open_search)

        def convert(path: str, importance: Tensor) -> Tensor:
            module = model.get_submodule(path)
            _merge(module, merges)
            if not (form := self._format(model, path)):
                return torch.ones(_shape(module)[0])
            held, energies = HeldMatrix(form, *_shape(module)), torch.ones(_shape(module)[0])
            for start, floats in _runs(path, module):
                if form.bits == 8:
                    rows = recipes.round_to_bytes(floats)
                else:
                    rows, energies[start : start + len(floats)] = search()(floats, importance, form)
                held.write(start, rows)
            model.set_submodule(path, stand_in(module, held.weight(), dtype))
            return_free_blocks()
            return energies

        # An adapter for either end unties them. Routers are not converted.
        for module in (model.get_submodule(EMBEDDING), model.lm_head, *routers(model)):
            _merge(module, merges)
        is_tied = _is_tied(model)
        if not is_tied:
            convert(EMBEDDING, torch.ones(self.config.hidden_size))
        recipes.convert_in_order(model, cast(Family, family_of(self.config)), convert)
        if is_tied:
            _tie(model, dtype)
        return model

    def _format(self, model: Any, path: str) -> Format | None:
        module, layers = model.get_submodule(path), self.config.num_hidden_layers
        form = recipes.format_for(self.quantization, path, _shape(module)[1], layers)
        is_small = form and _is_quantized(module) and module.weight.format.bits <= form.bits
        return None if is_small else form


@dataclass(frozen=True)
class Fp8Checkpoint:
    """Each matrix is rounded on the device that first asks for it, so the host holds none.

    The embedding, the head and routers stay in floats. The head alone would lose more than all the
    layers do.
    """

    stored: Checkpoint
    adapter: Adapter | None
    quantization = fp8.FP8

    @property
    def config(self) -> Any:
        return self.stored.config

    def outline(self, dtype: torch.dtype) -> Any:
        return self._convert(self.stored.outline(dtype), dtype)

    def read(self, dtype: torch.dtype, device: torch.device) -> Any:
        return self._convert(self.stored.read(dtype, META), dtype)

    def _convert(self, model: Any, dtype: torch.dtype) -> Any:
        merges = self.adapter.merges(model, torch.float64) if self.adapter else {}
        adapted, floats = set(merges), {model.lm_head, *routers(model)}
        for path, module in list(model.named_modules()):
            _merge(module, merges)
            is_wanted = isinstance(module, nn.Linear) and module not in floats
            if not is_wanted or any(size % FP8_MULTIPLE for size in _shape(module)):
                continue
            read: Callable[[torch.device], fp8.Fp8Rows] = partial(_in_fp8, path, module.weight)
            if module in adapted and not module.weight.is_meta:
                # It is no map of a file any more, and takes half the memory once it is rounded.
                read = read(module.weight.device).to
            weight = fp8.Fp8Weight(*_shape(module), cache(read))
            model.set_submodule(path, stand_in(module, weight, dtype))
            del module.weight
        return model


def _in_fp8(path: str, weight: Tensor, device: torch.device) -> fp8.Fp8Rows:
    rows = fp8.joined(
        [fp8.to_fp8(run.to(device)) for run in weight.split(fp8.rows_per_run(weight))]
    )
    if not rows.scales.isfinite().all():
        raise UnsupportedModelError(f"its {path} has weights that are no numbers")
    return rows


def _merge(module: Any, merges: dict[nn.Module, Callable[[], None]]) -> None:
    """Merge the adapter's part for a module, if that is still to be done."""
    if module in merges:
        release = page_releaser(module.weight)
        merges.pop(module)()
        release()


def _runs(path: str, module: Any) -> Iterator[tuple[int, Tensor]]:
    """Yield a module's rows in float32, leaving none of its file in memory."""
    weight, (outputs, inputs) = module.weight, _shape(module)
    release = None if _is_quantized(module) else page_releaser(weight)
    read = weight.floats if _is_quantized(module) else partial(_dense_rows, weight)
    for start in range(0, outputs, count := rows_per_read(inputs)):
        floats = read(start, min(start + count, outputs))
        if not all(abs(float(end)) < MAX_WEIGHT for end in floats.aminmax()):
            raise UnsupportedModelError(
                f"its {path} has weights that are no numbers, or beyond {MAX_WEIGHT:,.0f}"
            )
        yield start, floats
        if release:
            release()


def _dense_rows(weight: Tensor, start: int, stop: int) -> Tensor:
    return weight[start:stop].float().contiguous()


def _is_quantized(module: Any) -> bool:
    return isinstance(getattr(module, "weight", None), QuantizedWeight)


def _shape(module: Any) -> tuple[int, int]:
    return shape_of(module.weight)


def _is_tied(model: Any) -> bool:
    return model.lm_head.weight is model.model.embed_tokens.weight


def _tie(model: Any, dtype: torch.dtype) -> None:
    """Give the embedding the head's matrix."""
    if isinstance(head := model.lm_head, QuantizedLinear):
        model.model.embed_tokens = stand_in(model.model.embed_tokens, head.weight, dtype)
