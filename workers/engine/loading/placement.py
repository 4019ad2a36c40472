"""Which device each layer lives on, and moving a checkpoint there.

The first device also has the embedding and the head, so a step starts and ends on it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tokenspool.errors import StartError
from tokenspool.workers.engine.memory.budget import in_units
from tokenspool.workers.engine.memory.devices import meter_for
from tokenspool.workers.engine.models.meta import weights_bytes
from tokenspool.workers.engine.models.states import decoder_layers


@dataclass(frozen=True)
class Placement:
    devices: tuple[torch.device, ...]
    weights: tuple[int, ...]  # bytes on each device
    # For each layer, an index into `devices`. It is empty when there is only one.
    layer_devices: tuple[int, ...] = ()

    def move(self, source: Any, cast_to: torch.dtype | None = None) -> None:
        """Copy a memory-mapped checkpoint to the devices, one tensor at a time."""
        layers = decoder_layers(source) if self.layer_devices else []
        devices = [self.devices[home] for home in self.layer_devices]
        targets = {
            module: device
            for layer, device in zip(layers, devices, strict=True)
            for module in layer.modules()
        }
        moved: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
        for module in source.modules():
            device = targets.get(module, self.devices[0])
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight not in moved:
                    moved[weight] = nn.Parameter(weight.to(device, cast_to), requires_grad=False)
                setattr(module, name, moved[weight])
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device))
        for layer, device in zip(layers, devices, strict=True):
            layer.register_forward_pre_hook(partial(_bring_inputs, device), with_kwargs=True)
        if layers:
            layers[-1].register_forward_hook(lambda _, __, out: _moved(out, self.devices[0]))


def place(model: Any, devices: Sequence[torch.device], memory_fraction: float) -> Placement:
    """Assign the layers of a meta model to devices, and refuse weights that do not fit."""
    meters = [meter_for(device) for device in devices]
    budgets = [int(memory_fraction * meter.total()) for meter in meters]
    weights, layer_devices = [weights_bytes(model)] + [0] * (len(devices) - 1), []
    if devices[1:]:
        layers = [weights_bytes(layer) for layer in decoder_layers(model)]
        if not layers:
            name = type(model).__name__
            raise StartError(f"{name} has no list of layers to spread; give one --device")
        if len(layers) < len(devices):
            raise StartError(f"--device names {len(devices)} devices for {len(layers)} layers")
        weights[0] -= sum(layers)
        layer_devices = spread(len(layers), [b - w for b, w in zip(budgets, weights, strict=True)])
        for home, size in zip(layer_devices, layers, strict=True):
            weights[home] += size
    for device, meter, size, budget in zip(devices, meters, weights, budgets, strict=True):
        if size > min(budget - meter.held(), meter.free()):
            ways = ["a higher --memory-fraction"] if budget - meter.held() < meter.free() else []
            ways += ["--dtype bfloat16"] if model.dtype == torch.float32 else []
            ways += ["more GPUs (--device 0+1)"] if device.type == "cuda" else []
            raise StartError(
                f"{in_units(size)} of weights do not fit on {device}: the budget is"
                f" {in_units(budget)} of {in_units(meter.total())}, the process takes"
                f" {in_units(meter.held())} and {in_units(meter.free())} is free."
                f" Try {' or '.join([*ways, 'a smaller model'])}."
            )
    return Placement(tuple(devices), tuple(weights), tuple(layer_devices))


def spread(layers: int, rooms: Sequence[int]) -> list[int]:
    """Assign each layer a device, in runs.

    It maximises the least room per layer on any device, since that bounds the KV pool.
    """
    counts = [1] * len(rooms)
    for _ in range(layers - len(rooms)):
        counts[max(range(len(rooms)), key=lambda home: rooms[home] / (counts[home] + 1))] += 1
    return [home for home, count in enumerate(counts) for _ in range(count)]


def _bring_inputs(device: torch.device, _: nn.Module, *inputs: Any) -> Any:
    return _moved(inputs, device)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(device)
    if type(value) in (tuple, list):
        return type(value)(_moved(each, device) for each in value)
    if type(value) is dict:
        return {name: _moved(each, device) for name, each in value.items()}
    return value
