"""vLLM: speaking to it through `/v1/completions` with `return_token_ids`, and starting it.

That route takes no images, so a job that has some goes to `/inference/v1/generate`.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import sys
from itertools import count
from pathlib import Path
from typing import Any

import httpx2
import numpy as np
from tokenizers import Tokenizer

from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.jobs.spec import ABILITIES, JobSpec
from tokenspool.tasks.models.model import Model
from tokenspool.tasks.models.vision import Vision
from tokenspool.workers import programs
from tokenspool.workers.checkpoints.adapters import adapters_of, find_peft_adapter, own_adapter
from tokenspool.workers.engine.memory.budget import GIB
from tokenspool.workers.engine.results import Logprobs
from tokenspool.workers.hardware import count_cores
from tokenspool.workers.outside.engines.interface import (
    Banned,
    Continuation,
    Reader,
    Served,
    Status,
    Tokens,
    read_vectors,
)
from tokenspool.workers.outside.engines.vllm_images import (
    GENERATE,
    has_tower,
    marker_of,
    with_images,
)
from tokenspool.workers.outside.engines.vllm_penalties import MAX_LISTED_TOKENS, EarlierPenalties
from tokenspool.workers.outside.errors import EngineError, RefusedError
from tokenspool.workers.outside.http import HttpClient
from tokenspool.workers.outside.images import SMALLEST, EngineImage, estimate_vision
from tokenspool.workers.outside.launching import gpus
from tokenspool.workers.outside.launching.interface import (
    Command,
    flags,
    split_arguments,
)

log = logging.getLogger(__name__)

LACKING = ("temperature_above_2", "logit_bias_above_1024_tokens", "mixed_penalties")
MIN_BIAS = -100.0
MAX_TOP_LOGPROBS = 20
MAX_REJECTED_DRAWS = 16
# vLLM does not report its --max-num-seqs. This is its lowest default on a GPU.
MAX_SLOTS = 256
KV_TOKENS_PER_SLOT = 1024

VERSION = "0.32.0"
# Its makers' build on PyPI is for CUDA 13. They keep the one for a CPU on an index of their own.
MIN_DRIVER = 580
CPU_INDEX = f"https://wheels.vllm.ai/{VERSION}/cpu"
GPU_SIZE, CPU_SIZE = "4 GB", "1 GB"
RESERVED = ("--host", "--port", "--uds", "--api-key", "--model", "--served-model-name")
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
MAX_LORAS_PER_STEP = 8
MAX_CPU_POOL_BYTES = 4 * GIB
# An allowance for activations, CUDA graphs and a small KV pool.
WORKSPACE_BYTES = 3 * GIB
# The metrics that show progress. While a long prompt is read, only the last one changes.
PROGRESS = re.compile(
    r"^vllm:(?:prompt_tokens_total|generation_tokens_total|kv_cache_usage).*", re.M
)

Scored = tuple[int, Logprobs | None]


class Vllm:
    name = "vllm"
    abilities = tuple(each for each in ABILITIES if each not in LACKING)
    follows_grammars = True
    how_to_embed = "--runner pooling"

    def __init__(self, http: HttpClient, model_id: str, tokens: Tokens):
        self._http = http
        self._wanted = self._model_id = model_id

    async def status(self, quick: bool = False) -> Status:
        cards = {each["id"]: each for each in (await self._http.json("/v1/models"))["data"]}
        bases = [name for name, card in cards.items() if card.get("max_model_len")]
        if not bases:
            raise RefusedError("its /v1/models is not vLLM's; check --engine")
        # It may have come back with another base model, which must show as a change.
        self._model_id = self._wanted or bases[0]
        if not (card := cards.get(self._model_id)):
            listed = ", ".join(cards)
            raise RefusedError(f"it has no model {self._model_id}, only {listed}")
        base = card if self._model_id in bases else cards.get(card["parent"], cards[bases[0]])
        served = Served(base["root"], adapter="" if card is base else card["root"])
        return Status(served, base["max_model_len"])

    async def version(self) -> str:
        return str((await self._http.json("/version"))["version"])

    async def slots(self, context_length: int) -> int:
        """Estimate how many jobs its KV pool holds."""
        try:
            info = re.search(
                r"^vllm:cache_config_info\{.*", await self._http.text("/metrics"), re.M
            )
        except RefusedError:
            info = None
        sizes = dict(re.findall(r'(\w+)="(\d+)"', info[0] if info else ""))
        tokens = int(sizes.get("kv_cache_size_tokens", 0))
        fitting = max(1, tokens // min(context_length, KV_TOKENS_PER_SLOT))
        return min(fitting, MAX_SLOTS) if tokens else MAX_SLOTS

    async def detokenize(self, tokens: list[int]) -> str:
        body = {"model": self._model_id, "tokens": tokens}
        return str((await self._http.json("/detokenize", body))["prompt"])

    async def vision(self, model: Model, tokenizer: Tokenizer) -> Vision | None:
        known = model.name.vision
        if not (marker := known.marker if known else marker_of(model.name, tokenizer)):
            return None

        async def length(*images: EngineImage) -> int:
            parts = [{"type": "image_url", "image_url": {"url": each.url}} for each in images]
            chat = [{"role": "user", "content": [*parts, {"type": "text", "text": "?"}]}]
            body = {"model": self._model_id, "messages": chat}
            return int((await self._http.json("/tokenize", body))["count"])

        async def count(image: EngineImage) -> int:
            return await length(image) - text_alone

        text_alone = await length()
        await length(EngineImage.blank(SMALLEST))  # It may have been started for text alone.
        try:
            await self._http.json(*with_images({"model": self._model_id, "prompt": [0]}, ()))
        except RefusedError as error:
            raise RefusedError(f"its {GENERATE} needs --enable-scale-out") from error
        return known or await estimate_vision(model, tokenizer, marker, count)

    async def embed(self, inputs: list[list[int]], scope: str) -> list[bytes]:
        body = {"model": self._model_id, "input": inputs, "encoding_format": "base64"}
        body["cache_salt"] = _salt(scope)
        return read_vectors(await self._http.json("/v1/embeddings", body))

    async def generate(self, request: Continuation, reader: Reader) -> None:
        spec, body, penalties = request.spec, self._body(request), EarlierPenalties(request)
        if _lacks_prompt_logprobs(request, reader):
            # vLLM does not stream a prompt's log probabilities, so ask for one token without a
            # stream.
            reader.take(
                *await self._one(request, body | {"min_tokens": min(1, request.min_tokens)}, reader)
            )
            return
        has_drawn = False

        def on_event(event: Any) -> bool:
            nonlocal has_drawn
            reader.is_heard = True
            for choice in event["choices"]:
                for token, scores in _tokens(choice, spec.logprobs):
                    if not penalties.keeps(token):
                        return False
                    has_drawn = True
                    if not reader.take(token, scores):
                        return False
                    # The presence penalty is sent as a bias, so a new token needs a new request
                    # with it added.
                    if spec.presence_penalty and request.generated and token not in penalties:
                        return False
                if choice.get("finish_reason"):
                    has_drawn = True
                    return False
            return True

        for redraw in count():
            more = {
                "logit_bias": penalties.added_to(spec.logit_bias),
                "seed": request.seed(-redraw),
            }
            await self._http.stream(*_call(request, body | more | {"stream": True}), on_event)
            if has_drawn:
                return

    async def draw(self, request: Continuation, banned: Banned, reader: Reader) -> None:
        """Name the allowed tokens if they are few enough. Else ban the likely ones that are not."""
        spec, penalties = request.spec, EarlierPenalties(request)
        body = self._body(request) | {"min_tokens": 0}  # The mask decides about EOS.
        allowed, bias = np.flatnonzero(~banned), dict(spec.logit_bias)
        draws = MAX_REJECTED_DRAWS if len(allowed) > MAX_LISTED_TOKENS else 0
        for redraw in range(1, draws + 1):
            if len(bias) + MAX_TOP_LOGPROBS + draws >= MAX_LISTED_TOKENS:
                break
            more = {"seed": request.seed(redraw), "logprobs": MAX_TOP_LOGPROBS}
            token, scores = await self._one(
                request, body | more | {"logit_bias": penalties.added_to(bias)}, reader
            )
            assert scores
            if token < len(banned) and not banned[token] and penalties.keeps(token):
                reader.take(token, None if spec.logprobs is None else scores.trimmed(spec.logprobs))
                return
            likely = [token, *(each for each, _ in scores.top)]
            bias |= {each: MIN_BIAS for each in likely if each >= len(banned) or banned[each]}
        # A tokenizer's lowest ids are its single bytes and its commonest pieces.
        lowest = allowed[:MAX_LISTED_TOKENS].tolist()
        body |= {"allowed_token_ids": lowest, "logit_bias": penalties.for_tokens(lowest, bias)}
        reader.take(*await self._one(request, body | {"seed": request.seed(draws + 1)}, reader))

    async def _one(self, request: Continuation, body: dict[str, Any], reader: Reader) -> Scored:
        """Ask for one token, and for the prompt's log probabilities if the reader lacks them."""
        spec, body = request.spec, body | {"max_tokens": 1}
        if scores_prompt := _lacks_prompt_logprobs(request, reader):
            body["prompt_logprobs"] = spec.logprobs or 0
        (choice,) = (await self._http.json(*_call(request, body)))["choices"]
        reader.is_heard = True
        if not (tokens := _tokens(choice, body["logprobs"])):
            raise EngineError("it made no token")
        if scores_prompt:
            reader.prompt_logprobs = _prompt_logprobs(choice, spec)
        return tokens[0]

    def _body(self, request: Continuation) -> dict[str, Any]:
        spec = request.spec
        # Every field is sent, since vLLM has defaults of its own for what is left out.
        body = {
            "model": self._model_id,
            "prompt": request.prompt,
            "max_tokens": request.max_tokens,
            "min_tokens": request.min_tokens,
            "temperature": spec.temperature,
            "top_p": max(spec.top_p, 1e-6),
            "top_k": spec.top_k,
            "min_p": spec.min_p,
            "seed": request.seed(),
            # It would count an earlier token's presence a second time, beside the bias.
            "presence_penalty": 0.0 if request.generated else spec.presence_penalty,
            "frequency_penalty": spec.frequency_penalty,
            "repetition_penalty": spec.repetition_penalty,
            "logit_bias": spec.logit_bias,
            "ignore_eos": spec.ignore_eos,
            "stop_token_ids": [] if spec.ignore_eos else request.eos_ids,
            "logprobs": spec.logprobs,
            "cache_salt": _salt(spec.cache_scope),
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        if request.grammar:
            # In this form only vLLM's llguidance backend takes it, whose masks are our own.
            grammar = json.dumps({"grammars": [{"lark_grammar": request.grammar}]})
            body["structured_outputs"] = {"grammar": grammar}
        return body


def _call(request: Continuation, body: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    return with_images(body, request.images) if request.images else ("/v1/completions", body)


def _salt(scope: str) -> str:
    return hashlib.sha256(scope.encode()).hexdigest()


def _lacks_prompt_logprobs(request: Continuation, reader: Reader) -> bool:
    return request.spec.prompt_logprobs and not request.generated and reader.prompt_logprobs is None


def _tokens(choice: Any, alternatives: int | None) -> list[Scored]:
    """Return a choice's tokens, with their log probabilities if those were asked for."""
    tokens = choice["token_ids"] or []
    if alternatives is None or not tokens:
        return [(token, None) for token in tokens]
    given = choice.get("logprobs") or {"token_logprobs": [], "top_logprobs": []}
    if "content" in given:  # with images
        tops = [
            [(t["token_id"], t["logprob"]) for t in e["top_logprobs"]] for e in given["content"]
        ]
        owns = [each["logprob"] for each in given["content"]]
    else:
        owns, tops = given["token_logprobs"], list(map(_by_id, given["top_logprobs"]))
    rows = zip(owns, tops, strict=True)
    scores = [Logprobs.of(own, top, alternatives) for own, top in rows if own is not None]
    if len(scores) != len(tokens):
        raise EngineError(f"it gave {len(scores)} log probabilities for {len(tokens)} tokens")
    return list(zip(tokens, scores, strict=True))


def _by_id(top: dict[str, float] | None) -> list[tuple[int, float]]:
    return [(int(name.removeprefix("token_id:")), each) for name, each in (top or {}).items()]


def _prompt_logprobs(choice: Any, spec: JobSpec) -> list[Logprobs]:
    """Read the rows from the prompt's second token on. Each has its token among the likeliest."""
    rows, scores = choice.get("prompt_logprobs") or [], []
    for token, row in zip(spec.prompt[1:], rows[1:], strict=False):
        top = {int(each): about["logprob"] for each, about in (row or {}).items()}
        if token in top:
            scores.append(Logprobs.of(top[token], list(top.items()), spec.logprobs or 0))
    if len(scores) != (wanted := len(spec.prompt) - 1):
        raise EngineError(f"it gave {len(scores)} of the prompt's {wanted} log probabilities")
    return scores


class VllmLauncher:
    how_to_install = (
        f"`pip install vllm=={VERSION}` in an environment of its own whose bin folder is on PATH"
        " (docs.vllm.ai has the builds for other devices than NVIDIA's)"
    )

    def __init__(self, settings: WorkerSettings):
        self._settings, self.model = settings, settings.model
        self._extra = split_arguments(settings.engine_args, RESERVED)
        if settings.kv_tokens:
            raise StartError("vLLM sizes its KV pool by --memory-fraction; leave out --kv-tokens")
        self._lora_flags = _lora_flags(settings)
        self._progress: list[str] = []

    @staticmethod
    def find(device: str) -> str | None:
        on_cpu = _is_on_cpu(device)
        for folder in programs.search_path(f"vllm-{VERSION}-{'cpu' if on_cpu else 'cuda'}"):
            if program := shutil.which("vllm", path=folder):
                environment = Path(program).resolve().parent.parent
                builds = environment.glob("lib/python*/site-packages/vllm-*.dist-info")
                # No build runs on both. One that does not show its kind is trusted.
                if all(("cpu" in each.name) == on_cpu for each in builds):
                    return program
        return None

    @staticmethod
    def install(device: str) -> None:
        on_cpu = _is_on_cpu(device)
        if sys.platform != "linux" or not (on_cpu or gpus.is_nvidia(device)):
            raise StartError("it is installed only on Linux, for a CPU or an NVIDIA GPU")
        if not on_cpu and (driver := gpus.nvidia_driver() or MIN_DRIVER) < MIN_DRIVER:
            raise StartError(f"its usual build needs NVIDIA's driver {MIN_DRIVER}, not {driver}")
        size = CPU_SIZE if on_cpu else GPU_SIZE
        log.info("Getting vLLM %s, about %s, into %s", VERSION, size, programs.programs_folder())
        if on_cpu:
            source = ["--extra-index-url", CPU_INDEX, "--torch-backend", "cpu"]
            programs.install_with_uv(f"vllm-{VERSION}-cpu", [f"vllm=={VERSION}+cpu", *source])
        else:
            programs.install_with_uv(f"vllm-{VERSION}-cuda", [f"vllm=={VERSION}"])

    def least_bytes(self) -> int:
        return _weights_bytes(self._settings) + WORKSPACE_BYTES

    def command(self, socket: Path, key: str) -> Command:
        settings = self._settings
        on_cpu, program = _is_on_cpu(settings.device), self.find(settings.device) or "vllm"
        share = settings.memory_fraction * gpus.memory_of(settings.device)[0]
        chosen = {
            # Its key guards only some routes, so a port would not be private.
            "--uds": socket,
            # If that is an adapter's name, only the adapter is served.
            "--served-model-name": settings.served_name + "-base" * bool(own_adapter(settings)),
            "--revision": settings.revision,
            "--tokenizer-revision": settings.revision,
            "--dtype": settings.dtype,
            # By default, vLLM finds the task from the same files as the worker does.
            "--runner": {"embed": "pooling", "generate": "generate"}.get(settings.task),
            # Without `auto`, it refuses a model whose whole context the KV pool cannot hold.
            "--max-model-len": settings.context or "auto",
            "--max-num-seqs": settings.concurrency,
            "--max-num-batched-tokens": settings.step_tokens,
            "--tensor-parallel-size": len(gpus.numbers_of(settings.device)),
            "--gpu-memory-utilization": round(settings.memory_fraction, 4),
            # On a CPU it would take its whole share, and refuse to start unless that is free.
            "--kv-cache-memory-bytes": on_cpu and min(MAX_CPU_POOL_BYTES, int(share / 4)),
        }
        line = [program, "serve", os.path.expanduser(settings.model), *flags(chosen)]
        line += ["--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
        line += ["--enable-scale-out"] * has_tower(settings)
        defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        if sys.platform == "linux":
            defaults["GLOO_SOCKET_IFNAME"] = "lo"
        if on_cpu and settings.threads and settings.threads < count_cores():
            # Left alone, every engine would pin its threads to the same cores.
            defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
            defaults["OMP_NUM_THREADS"] = str(settings.threads)
        environment = {name: os.environ.get(name, value) for name, value in defaults.items()}
        environment |= {"VLLM_API_KEY": key, "VLLM_RPC_BASE_PATH": str(socket.parent)}
        # It compiles kernels with programs that lie beside it.
        beside = Path(program).resolve().parent
        environment["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), str(beside)])
        environment["PYTHONUNBUFFERED"] = "1"
        return Command([*line, *self._lora_flags, *self._extra], environment)

    def is_stepping(self, engine: httpx2.Client) -> bool:
        """Its /health stays 200 while its core hangs, so look for tokens: others', or our own."""
        if self._has_progressed(engine) or not self._progress:
            return True  # Without its counters, a full engine could not be told from a hung one.
        try:
            trial = {"prompt": [0], "max_tokens": 1, "temperature": 0}
            answer = engine.post("/v1/completions", json=trial)
            if answer.is_client_error:  # The model may be one that embeds.
                answer = engine.post("/v1/embeddings", json={"input": [0]})
            return not answer.is_server_error
        except httpx2.TimeoutException:
            return self._has_progressed(engine)

    def _has_progressed(self, engine: httpx2.Client) -> bool:
        before, self._progress = self._progress, PROGRESS.findall(engine.get("/metrics").text)
        return self._progress != before


def _is_on_cpu(device: str) -> bool:
    return device.lower() == "cpu" or not gpus.has_gpu()


def _weights_bytes(settings: WorkerSettings) -> int:
    from huggingface_hub import model_info

    if (folder := Path(settings.model).expanduser()).is_dir():
        sizes = {file.name: file.stat().st_size for file in folder.glob("*.safetensors")}
    else:
        try:
            info = model_info(settings.model, revision=settings.revision, files_metadata=True)
            sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        except Exception:
            sizes = {}  # The message below gives a way on, whatever the hub's reason.
    # Some repositories hold the weights a second time, in a folder or as `consolidated`.
    weights = [n for n in sizes if re.fullmatch(r"(?!consolidated)[^/]*\.safetensors", n)]
    if not (total := sum(sizes[name] for name in weights)):
        raise StartError(
            f"cannot tell the size of {settings.model}, to divide its device; give its table a"
            " memory_fraction"
        )
    return total


def _lora_flags(settings: WorkerSettings) -> list[str]:
    adapters = {name: find_peft_adapter(name, path) for name, path in adapters_of(settings).items()}
    if not adapters:
        return []
    widest = max(adapters, key=lambda name: adapters[name].rank)
    if (rank := adapters[widest].rank) > LORA_RANKS[-1]:
        raise StartError(f"the adapter {widest} has rank {rank}; vLLM's limit is {LORA_RANKS[-1]}")
    sizes: dict[str, object] = {
        "--max-lora-rank": next(each for each in LORA_RANKS if each >= rank),
        "--max-loras": min(len(adapters), MAX_LORAS_PER_STEP),
        "--max-cpu-loras": len(adapters),
    }
    modules = [f"{name}={adapter.folder}" for name, adapter in adapters.items()]
    return ["--lora-modules", *modules, "--enable-lora", *flags(sizes)]
