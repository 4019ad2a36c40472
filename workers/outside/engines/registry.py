"""The outside engines, by their names for `--engine`."""

from typing import NamedTuple

from tokenspool.workers.outside.engines.interface import OutsideEngine
from tokenspool.workers.outside.engines.llama_server import LlamaServer, LlamaServerLauncher
from tokenspool.workers.outside.engines.vllm import Vllm, VllmLauncher
from tokenspool.workers.outside.launching.interface import Launcher


class EngineKind(NamedTuple):
    client: type[OutsideEngine]
    launcher: type[Launcher]


ENGINES = {
    Vllm.name: EngineKind(Vllm, VllmLauncher),
    LlamaServer.name: EngineKind(LlamaServer, LlamaServerLauncher),
}
