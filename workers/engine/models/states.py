"""Reaching the hidden states between the layers of a transformers model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn


def decoder_layers(model: Any) -> list[nn.Module]:
    """Return a model's layers, or none if it has no list of them."""
    count = model.config.get_text_config().num_hidden_layers
    lists = (each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList))
    return next((list(each) for each in lists if len(each) == count), [])


@contextlib.contextmanager
def watching_states(model: Any, see: Callable[[Tensor], None]) -> Iterator[None]:
    """Show `see` the state that enters the first layer, and the one that leaves each layer.

    A state is [sequences, tokens, ...], and `see` may change it in place.
    """

    def show(state: Tensor) -> None:
        # Gemma 3n stacks several states of each token along a first axis.
        is_stacked = hasattr(model.config.get_text_config(), "altup_num_inputs")
        see(state.movedim(0, 2) if is_stacked else state)

    def entering(_: nn.Module, inputs: tuple[Tensor, ...], named: dict[str, Any]) -> None:
        show(inputs[0] if inputs else named["hidden_states"])

    def leaving(_: nn.Module, __: Any, output: Any) -> None:
        show(output if isinstance(output, Tensor) else output[0])

    layers = decoder_layers(model)
    with contextlib.ExitStack() as hooks:
        for layer in layers[:1]:
            hooks.enter_context(layer.register_forward_pre_hook(entering, with_kwargs=True))
        for layer in layers:
            # It goes before the hook that takes a spread model's last state to the first device.
            hooks.enter_context(layer.register_forward_hook(leaving, prepend=True))
        yield
