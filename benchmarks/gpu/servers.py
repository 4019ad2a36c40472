"""The race's servers: what each needs of the device, and starting it with `tokenspool up`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.gpu.checkpoints import Shape
from benchmarks.gpu.load import RaceError
from benchmarks.rig import TOKENSPOOL, Rig
from tokenspool import Client
from tokenspool.client.calls import Call

SLOTS = 256
# Of a worker, beyond its weights and KV: the CUDA context, graphs and a step's activations.
PROCESS_BYTES = 4 * 10**9
MAX_START_SECONDS = 300
PATIENCE_SECONDS = 20


@dataclass(frozen=True)
class Server:
    name: str  # that its model is served under
    shape: Shape
    kv_tokens: int = 8192
    workers: int = 1
    drafts: bool = False  # Random weights loop, and drafts would predict that.
    quantize: str = ""

    @property
    def device_bytes(self) -> int:
        """Count the weights in 16 bits, which a worker may hold while it quantizes them."""
        pool = self.kv_tokens * self.shape.kv_bytes_per_token
        return self.workers * (self.shape.weights_bytes + pool + PROCESS_BYTES)

    def shrunk(self) -> "Server":
        return replace(self, shape=self.shape.shrunk(), kv_tokens=min(self.kv_tokens, 8192))


def in_groups(servers: Iterable[Server], free_bytes: int) -> list[list[Server]]:
    """Divide servers into groups that fit the device together. A start is slow, so theirs overlap.

    One that seems too large gets a group to itself, and `up` then says what it lacks.
    """
    groups: list[list[Server]] = []
    for server in sorted(servers, key=lambda each: -each.device_bytes):
        for group in groups:
            if sum(each.device_bytes for each in [*group, server]) <= free_bytes:
                group.append(server)
                break
        else:
            groups.append([server])
    return groups


class Running:
    """A server that has been started, and may still be loading."""

    def __init__(self, rig: Rig, server: Server, model: Path, device: str):
        self.server = server
        options = {
            "model": model,
            "name": server.name,
            "engine": "builtin",
            "devices": ",".join([f"{device}:{SLOTS}"] * server.workers),
            "kv-tokens": server.kv_tokens,
            "speculate": "lookup" if server.drafts else "off",
            "quantize": server.quantize,
            "port": "0",
            "data-dir": rig.folder / server.name,
        }
        given = [f"--{name}={value}" for name, value in options.items() if value]
        self.process = rig.run(*TOKENSPOOL, "up", *given, env={"HF_HUB_OFFLINE": "1"})

    @cached_property
    def url(self) -> str:
        """It waits until the server is ready."""
        try:
            return self.process.says(r"is ready at (\S+)\. ", MAX_START_SECONDS)[1]
        except (RuntimeError, TimeoutError):
            last_words = self.process.output.strip().rpartition("\n")[2]
            raise RaceError(f"it did not start: {last_words}") from None

    @cached_property
    def api(self) -> Client:
        return Client(self.url, patience=PATIENCE_SECONDS, first_patience=PATIENCE_SECONDS)

    def workers(self) -> list[dict[str, Any]]:
        return list(self.api.send(Call("GET", "/v1/workers"))["data"])

    def describe(self) -> str:
        worker = self.workers()[0]
        exact = {True: "yes", False: "NO", None: "not reported"}[worker.get("exact")]
        weights = worker.get("quantization") or worker["dtype"]
        return (
            f"{self.server.shape.name} in {weights}, {worker['forward']} forward,"
            f" {worker['kernels']} kernels, drafts: {worker['speculate']}, exact: {exact}"
        )

    def warnings(self) -> list[str]:
        return re.findall(r"^.* (?:warning|error): .*$", self.process.output, re.MULTILINE)
