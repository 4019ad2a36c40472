"""Merging a LoRA adapter into a model's weights, so that a token costs what the base's does."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from tokenspool.workers.engine.loading.adapter_config import AdapterConfig, weights_file
from tokenspool.workers.engine.loading.errors import UnsupportedModelError
from tokenspool.workers.engine.loading.stored import map_tensors, name_in_model

SAVED_NAME = re.compile(r"(?:base_model\.model\.)?(.+?)\.((?:lora_|base_layer\.).+|[^.]+)")
LORA_PARTS = {"lora_A.weight", "lora_B.weight", "lora_B.bias", "lora_magnitude_vector"}
EMBEDDING_PARTS = {"lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector"}
TOWER = re.compile(r"\b(vision_tower|vision_model|visual|multi_modal_projector|connector)\.")
SPARE_COPIES = re.compile(r"\b(modules_to_save|original_module)\.")  # of what is saved whole
ROWS_PER_PRODUCT = 512


class Adapter:
    def __init__(self, folder: Path):
        self._config = AdapterConfig.read(folder)
        if self._config.unmergeable_reason:
            raise UnsupportedModelError(self._config.unmergeable_reason)
        file = weights_file(folder)
        self._modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        self.changes_tower = False
        for name, tensor in map_tensors(file).items():
            if not (found := SAVED_NAME.fullmatch(name)):
                raise UnsupportedModelError(f"its adapter has {name}, which is no part of LoRA")
            if TOWER.search(name):
                self.changes_tower = True
            elif not SPARE_COPIES.search(name):
                self._modules[found[1]][found[2].removeprefix("base_layer.")] = tensor
        if not self._modules:
            raise UnsupportedModelError(f"its {file.name} has no weights for the text model")

    def merge_into(self, model: Any) -> None:
        """Change the model's weights where they lie, one at a time.

        On a meta model it finds an adapter that does not fit, and gives the true sizes.
        """
        for merge in self.merges(model).values():
            merge()

    @torch.no_grad()
    def merges(
        self, model: Any, precision: torch.dtype = torch.float32
    ) -> dict[nn.Module, Callable[[], None]]:
        """Put in the weights that were saved whole, and return how to merge each other module."""
        modules = dict(model.named_modules())
        found = [
            (name, self._find(modules, name, model.config), own)
            for name, own in self._modules.items()
        ]
        self._resize_vocabulary(model, [(module, own) for _, module, own in found])
        # Whole weights go first, since a tied one may then get two different sums.
        for name, module, parts in found:
            self._replace(name, module, parts)
        pending: dict[nn.Module, Callable[[], None]] = {}
        for name, module, parts in found:
            if lora := {part: each for part, each in parts.items() if part.startswith("lora_")}:
                pending[module] = partial(self._add, name, module, lora, precision)
        return pending

    def _find(self, modules: dict[str, nn.Module], name: str, config: Any) -> Any:
        wrapped = re.sub(r"^language_model\.model\.", "model.language_model.", name)
        for each in (name, name_in_model(name, config), wrapped):
            if each in modules:
                return modules[each]
        raise self._misfit(f"has no {name}")

    def _resize_vocabulary(self, model: Any, found: list[tuple[Any, dict[str, Tensor]]]) -> None:
        """Make room for tokens that were added in training, whose rows the adapter then holds."""
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        saved = {module: own["weight"] for module, own in found if "weight" in own}
        covered = {end.weight: saved[end] for end in ends if end in saved}
        sizes = {len(covered.get(end.weight, end.weight)) for end in ends}
        if covered and len(sizes) == 1 and (size := sizes.pop()) != len(ends[0].weight):
            for weight in covered:
                weight.data = weight.new_empty(size, weight.shape[1])
            model.config.get_text_config().vocab_size = size

    def _replace(self, name: str, module: Any, parts: dict[str, Tensor]) -> None:
        """Take the tensors that were trained or saved whole."""
        # PEFT trains a copy of each of `modules_to_save`, which is then tied to nothing.
        is_copy = any(name.endswith(each) for each in self._config.modules_to_save)
        for part, tensor in parts.items():
            if part.startswith("lora_"):
                continue
            old = getattr(module, part, None)
            if not isinstance(old, Tensor) or old.shape != tensor.shape:
                raise self._misfit(f"has no {name}.{part} of the shape {list(tensor.shape)}")
            new = tensor.to(old.device, old.dtype)
            if is_copy and isinstance(old, nn.Parameter):
                setattr(module, part, nn.Parameter(new, requires_grad=False))
            else:
                old.data = new

    @torch.no_grad()
    def _add(
        self, name: str, module: Any, parts: dict[str, Tensor], precision: torch.dtype
    ) -> None:
        is_table = isinstance(module, nn.Embedding)
        names = ("lora_embedding_A", "lora_embedding_B")
        names = names if is_table else ("lora_A.weight", "lora_B.weight")
        known = EMBEDDING_PARTS if is_table else LORA_PARTS
        is_matrix = is_table or isinstance(module, nn.Linear | transformers.Conv1D)
        if not is_matrix or not set(names) <= parts.keys() <= known:
            listed = ", ".join(sorted(parts))
            raise UnsupportedModelError(f"its adapter for {name} ({listed}) cannot be merged here")
        old = module.weight
        parts = {part: each.to(old.device, precision) for part, each in parts.items()}
        a, b = (parts[each] for each in names)
        # These two keep their inputs along the first axis.
        is_transposed = is_table or isinstance(module, transformers.Conv1D)
        weight = old.T if is_transposed else old
        (outputs, inputs), rank = weight.shape, a.numel() // weight.shape[1]
        shapes = {names[0]: (rank, inputs), names[1]: (outputs, rank)}
        if not rank or any(x.shape != shapes.get(part, (outputs,)) for part, x in parts.items()):
            raise self._misfit(f"has another shape for {name}")
        scale = self._config.scale(name, rank)
        # A new tensor leaves alone whatever shared the old one, as PEFT does while unmerged.
        merged = old.new_empty(old.shape)
        for start in range(0, 0 if old.is_meta else outputs, ROWS_PER_PRODUCT):
            rows = slice(start, start + ROWS_PER_PRODUCT)
            some = (b[rows] @ a).mul_(scale).add_(weight[rows])
            if (magnitude := parts.get("lora_magnitude_vector")) is not None:  # DoRA
                some *= (magnitude[rows] / some.norm(dim=1))[:, None]
            (merged.T if is_transposed else merged)[rows] = some
        module.weight = nn.Parameter(merged, requires_grad=False)
        if (bias := parts.get("lora_B.bias")) is not None:
            bias = bias * scale + (0 if module.bias is None else module.bias)
            module.bias = nn.Parameter(bias.to(old.dtype), requires_grad=False)

    def _misfit(self, clause: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"the adapter does not fit {self._config.base}, which {clause}"
        )
