"""What a supervisor needs to know of one kind of engine."""

import shlex
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, Protocol

import httpx2

from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings


class Command(NamedTuple):
    line: list[str]
    environment: dict[str, str]  # variables to add to the inherited environment


class Launcher(Protocol):
    how_to_install: str  # instructions for installing it by hand
    model: str  # where an attached worker finds the tokenizer

    def __init__(self, settings: WorkerSettings):
        """Check what can be checked before the engine starts, or raise StartError."""

    @staticmethod
    def find(device: str) -> str | None:
        """Return the program to run on this device: one on PATH, or the one from `install`."""

    @staticmethod
    def install(device: str) -> None:
        """Install the tested version, in the build for this device, or raise StartError."""

    def least_bytes(self) -> int:
        """Estimate what the weights and the smallest useful KV pool take, over all devices."""

    def command(self, socket: Path, key: str) -> Command: ...

    def is_stepping(self, engine: httpx2.Client) -> bool:
        """Tell whether the engine's loop has turned, waiting at most the client's timeout."""


def split_arguments(text: str, reserved: Collection[str]) -> list[str]:
    """Split `--engine-args` as a shell would. `reserved` are the flags that it may not hold."""
    try:
        arguments = shlex.split(text)
    except ValueError as error:
        raise StartError(f"--engine-args cannot be split into words: {error}") from error
    for flag in (each.partition("=")[0].replace("_", "-") for each in arguments):
        if flag in reserved:
            raise StartError(
                f"--engine-args may not hold {flag}, which the worker sets; to choose it, start"
                " the engine yourself and give --engine-url"
            )
    return arguments


def flags(values: dict[str, object]) -> list[str]:
    """Spell out the flags that have a value."""
    return [str(word) for flag, value in values.items() if value for word in (flag, value)]
