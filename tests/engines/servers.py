"""Real outside engines, each serving a tiny float32 model."""

import contextlib
import re
import shutil

import httpx
import pytest

from benchmarks.rig import free_port, wait_for
from tests.programs import needed
from tests.tiny_gguf import save_as_gguf
from tests.web.dialects.openai.templates import HERMES

KEY = "engine-key"
CONTEXT = 2048


class Server:
    def __init__(self, rig, *command, env=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        where = ("--host", "127.0.0.1", "--port", str(self.port), "--api-key", KEY)
        self.process = rig.run(*map(str, command), *where, env=env)
        self.until_up()

    def get(self, path):
        headers = {"Authorization": f"Bearer {KEY}"}
        return httpx.get(self.url + path, headers=headers, trust_env=False, timeout=60)

    def metric(self, name):
        return float(re.search(rf"^\w+:{name}({{.*}})? (.*)", self.get("/metrics").text, re.M)[2])

    def until_up(self):
        def is_up():
            assert self.process.popen.poll() is None, self.process.output
            with contextlib.suppress(httpx.TransportError):
                return self.get("/health").status_code == 200

        wait_for(is_up, 900, "the engine")


class LlamaServer(Server):
    def __init__(self, rig, folder, embeds=False, options=()):
        file = rig.folder / f"model-{len(rig.processes)}.gguf"
        self.model = save_as_gguf(folder, file, change=lambda w, _: w.add_chat_template(HERMES))
        exact = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
        sizes = ("--parallel", 4, "--ctx-size", 4 * CONTEXT, "--threads", 1, "--gpu-layers", 0)
        more = ("--metrics", *("--embeddings", "--pooling", "last", "--batch-size", 32) * embeds)
        more, self._embeds = more + options, embeds
        super().__init__(rig, needed("llama-server"), "--model", self.model, *exact, *sizes, *more)

    def computed_tokens(self):
        if self._embeds:  # It counts only the steps of embeddings.
            return 32 * self.metric("n_decode_total")
        return self.metric("prompt_tokens_total")

    def is_busy(self):
        return any(slot["is_processing"] for slot in self.get("/slots").json())


class Vllm(Server):
    def __init__(self, rig, folder, embeds=False, options=()):
        program = shutil.which("vllm") or pytest.skip("vLLM is not on PATH; see `make test-vllm`")
        self.model = folder
        options += ("--dtype", "float32", "--max-num-seqs", 16, "--enforce-eager")
        options += ("--runner", "pooling") * embeds
        env = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_NO_USAGE_STATS": "1", "PYTHONPATH": ""}
        super().__init__(rig, program, "serve", folder, *options, env=env)

    def computed_tokens(self):
        return self.metric("prefix_cache_queries_total") - self.metric("prefix_cache_hits_total")

    def is_busy(self):
        return bool(self.metric("num_requests_running") + self.metric("num_requests_waiting"))


SERVERS = {"llama-server": LlamaServer, "vllm": Vllm}
