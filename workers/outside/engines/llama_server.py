"""llama.cpp's server: speaking to it through `/completion` with `return_tokens`, and starting it.

Its stream leaves out each token that ends in half a character. The next event counts those, and
has their text. Their ids are worked out from that text, or else asked for again with no stream.
It takes images only beside text, so such a job goes on from its text and not from its tokens.
"""

import asyncio
import json
import os
import re
import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath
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
from tokenspool.workers.checkpoints.adapters import adapters_of, find_gguf_adapter
from tokenspool.workers.checkpoints.gguf.files import find_gguf
from tokenspool.workers.checkpoints.gguf.header import parts_of, read_metadata
from tokenspool.workers.checkpoints.task import task_of
from tokenspool.workers.engine.memory.budget import GIB
from tokenspool.workers.engine.results import Logprobs
from tokenspool.workers.outside.engines.interface import (
    Banned,
    Continuation,
    Reader,
    Served,
    Status,
    Tokens,
    read_vectors,
)
from tokenspool.workers.outside.engines.llama_images import (
    NAMES_PROJECTOR,
    USUAL_MARKER,
    PromptText,
    find_projector,
    grammar_of_one_character,
)
from tokenspool.workers.outside.engines.split_characters import SplitCharacters
from tokenspool.workers.outside.errors import EngineError, RefusedError
from tokenspool.workers.outside.http import HttpClient
from tokenspool.workers.outside.images import IMAGE_PATIENCE, EngineImage, estimate_vision
from tokenspool.workers.outside.launching import gpus
from tokenspool.workers.outside.launching.interface import (
    Command,
    flags,
    split_arguments,
)

# llama-server takes no list of allowed tokens. A bias this large on them leaves the others no
# chance.
ALLOWED_BIAS = 512.0
# Without this, its last event repeats the prompt and every setting.
RESPONSE_FIELDS = ["stop", "tokens", "tokens_predicted", "completion_probabilities"]
# llama-server parses even a plain completion as a chat message, and fails on bytes that are not
# text, such as the rest of a character after a takeover. This parser accepts anything.
NO_PARSER = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})
# What llama-server cannot do. Its presence penalty counts the prompt, and a fixed bias cannot undo
# that only until a token first appears in the output.
LACKING = ("prompt_logprobs", "presence_penalty", "mixed_penalties")
# llama-server does not report its --cache-ram, so an operator marks one without that cache by this
# --alias.
NO_HOST_CACHE = "no-host-cache"

VERSION = "9222"
RESERVED = ("--host", "--port", "--api-key", "--api-prefix", "-m", "--model", "-hf", "--hf-repo")
MAX_SLOTS = 256
USUAL_CPU_SLOTS, USUAL_GPU_SLOTS = 4, 16
MIN_USUAL_CONTEXT = 4096
# The default limit on an input to embed. The server's workspace grows with its square.
MAX_USUAL_INPUT = 2048
WORKSPACE_BYTES = GIB
# Copies of the state of a slot's windowed or recurrent layers, 32 by default. A chat's next turn
# needs only the last ones, and those fit in what such layers leave of a slot's estimate.
CHECKPOINTS_PER_SLOT = 2


class LlamaServer:
    name = "llama-server"
    abilities = tuple(each for each in ABILITIES if each not in LACKING)
    follows_grammars = False
    how_to_embed = "--embeddings and a --pooling"

    def __init__(self, http: HttpClient, model_id: str, tokens: Tokens):
        self._http = http
        self._split = SplitCharacters(*tokens)
        self._model_id = model_id
        self._loaded_adapters: list[dict[str, Any]] = []
        self._lora: list[dict[str, Any]] = []
        self._may_cache = False
        self._slots = 0
        self._has_keys = False
        self._embedding = asyncio.Lock()
        self._bytes_of, self._marker = tokens.bytes_of, USUAL_MARKER
        self._text: PromptText  # set only if the model takes images

    async def status(self, quick: bool = False) -> Status:
        props = await self._http.json("/props")
        cards = (await self._http.json("/v1/models"))["data"]
        if props.get("role") == "router":
            raise RefusedError("it is a router; give the address of one model's server")
        # The server makes up a new marker at each start.
        self._marker = props.get("media_marker", USUAL_MARKER)
        if not quick:
            self._loaded_adapters = await self._http.json("/lora-adapters")
        meta, adapters = cards[0]["meta"], self._loaded_adapters
        names, self._slots = (cards[0]["id"], *cards[0].get("aliases", ())), props["total_slots"]
        # Not every build notes which adapter computed a prompt in its cache in host memory.
        self._may_cache = not adapters or NO_HOST_CACHE in names
        if self._model_id not in ("", *names):
            adapters = [_find_adapter(self._model_id, adapters, cards[0]["id"]) | {"scale": 1}]
        # A request that names no adapters reuses a cached prompt that was computed under one.
        self._lora = [{"id": each["id"], "scale": each["scale"]} for each in adapters]
        applied = [f"{PurePath(a['path']).name}*{a['scale']:g}" for a in adapters if a["scale"]]
        # Not every build names its quantization, but the size of the weights tells them apart.
        quantization = f"gguf:{meta['n_params']}:{meta['size']}"
        served = Served(props["model_path"], quantization, ",".join(applied), meta["n_vocab"])
        return Status(served, props["default_generation_settings"]["n_ctx"])

    async def version(self) -> str:
        return str((await self._http.json("/props"))["build_info"])

    async def slots(self, context_length: int) -> int:
        return self._slots

    async def detokenize(self, tokens: list[int]) -> str:
        return str((await self._http.json("/detokenize", {"tokens": tokens}))["content"])

    async def vision(self, model: Model, tokenizer: Tokenizer) -> Vision | None:
        props = await self._http.json("/props")
        if not props.get("modalities", {}).get("vision"):
            return None
        filler = " a" * (props["default_generation_settings"]["n_ctx"] + 8)

        async def length(*images: EngineImage) -> int:
            """Read a prompt's tokens off its refusal as too long, so that no image is encoded."""
            prompt = _with_images(self._marker * len(images) + filler, images)
            try:
                await self._http.json("/completion", {"prompt": prompt, "n_predict": 0})
            except RefusedError as error:
                if found := re.search(r"\((\d+) tokens\)", str(error)):
                    return int(found[1])
                raise
            raise RefusedError("it does not tell an image's tokens")

        async def count(image: EngineImage) -> int:
            return await length(image) - text_alone

        text_alone = await length()
        # It writes the tokens around an image itself, so the chat template must not.
        if vision := await estimate_vision(model, tokenizer, "", count):
            empty = await self._http.json("/tokenize", {"content": "", "add_special": True})
            self._text = PromptText(
                tokenizer, self._bytes_of, vision.placeholder_id, empty["tokens"]
            )
        return vision

    async def embed(self, inputs: list[list[int]], scope: str) -> list[bytes]:
        self._has_keys |= bool(scope)
        if not self._has_keys:
            return await self._embed(inputs)
        # A decoder reuses what a slot last embedded, whatever the request says. So requests take
        # turns, and each begins by overwriting every slot.
        async with self._embedding:
            return (await self._embed([[0]] * self._slots + inputs))[-len(inputs) :]

    async def _embed(self, inputs: list[list[int]]) -> list[bytes]:
        body = {"input": inputs, "encoding_format": "base64"}
        return read_vectors(await self._http.json("/v1/embeddings", body))

    async def generate(self, request: Continuation, reader: Reader) -> None:
        if await self._goes_on_within_character(request, None, reader):
            return
        spec, body = request.spec, self._body(request)
        taken: list[int] = []
        after_gap: Any = None

        def take(token: int, logprobs: Logprobs | None = None) -> bool:
            taken.append(token)
            return reader.take(token, logprobs)

        def on_event(event: Any) -> bool:
            nonlocal after_gap
            reader.is_heard = True
            if "prompt_progress" in event:
                told = event["prompt_progress"]
                if not request.generated:
                    reader.cached_tokens = told["cache"]
                reader.prompt_progress = told["processed"], told["total"]
                return True
            tokens = event["tokens"]
            if event["tokens_predicted"] == len(taken) + len(tokens):
                return bool(tokens) and take(tokens[0], _logprobs(event, spec.logprobs))
            if spec.logprobs is None and (spelt := self._spell(request, event, len(taken))):
                return all(map(take, spelt))
            after_gap = event
            return False

        # Progress events also make it notice a closed connection while it reads a long prompt.
        more = {"stream": True, "return_progress": True}
        await self._http.stream("/completion", body | more, on_event)
        if after_gap:
            rest = request._replace(generated=request.generated + taken)
            if not (tokens := self._spell(request, after_gap, len(taken))):
                count = after_gap["tokens_predicted"] - len(taken)
                body = self._body(rest) | {"n_predict": count, "n_probs": 0}
                tokens = (await self._ask(body, reader))["tokens"]
            await self._hand_over(rest, tokens, reader)

    async def draw(self, request: Continuation, banned: Banned, reader: Reader) -> None:
        if await self._goes_on_within_character(request, banned, reader):
            return
        spec, bias = request.spec, self._bias(request)
        # Raising the allowed tokens is shorter than banning the rest, but a penalty could cancel
        # it.
        if 2 * banned.sum() > len(banned) and not _penalises(spec):
            lift = ALLOWED_BIAS * max(1.0, spec.temperature)
            mask = {t: lift + bias.get(t, 0.0) for t in np.flatnonzero(~banned).tolist()}
        else:
            mask = bias | dict.fromkeys(np.flatnonzero(banned).tolist(), False)
        more = {"n_predict": 1, "logit_bias": list(mask.items()), "seed": request.seed(1)}
        answer = await self._ask(self._body(request) | more, reader)
        if logprobs := _logprobs(answer, spec.logprobs):
            reader.take(answer["tokens"][0], logprobs)
        else:
            await self._hand_over(request, answer["tokens"][:1], reader)

    async def _goes_on_within_character(
        self, request: Continuation, banned: Banned | None, reader: Reader
    ) -> bool:
        """If a job with images stopped within a character, have the server finish that one."""
        start = self._text.unfinished(request.generated) if request.images else b""
        if not (start and (grammar := grammar_of_one_character(start))):
            return False
        more = {"grammar": grammar, "n_predict": 4, "n_probs": 0, "response_fields": ["tokens"]}
        tokens = (await self._ask(self._body(request) | more, reader))["tokens"]
        rest = b"".join(map(self._bytes_of, tokens)).removeprefix(start)
        token = self._split.token_of(rest[0]) if rest else None
        if banned is not None and (token is None or banned[token]):
            token = int(banned.argmin())
        await self._hand_over(request, [] if token is None else [token], reader)
        return True

    def _spell(self, request: Continuation, event: Any, taken: int) -> Sequence[int]:
        """Work out the tokens of the event after a gap, if its text tells them."""
        if not event["tokens"]:
            return ()
        last, missing = event["tokens"][0], event["tokens_predicted"] - taken - 1
        ways = self._split.spellings(event["content"], missing, last)
        # Where the spelling is ambiguous, a greedy job asks again. A sampled job takes the first
        # spelling, since drawing again would make such characters rarer.
        return ways[0] if len(ways) == 1 or (ways and request.spec.temperature) else ()

    async def _hand_over(
        self, request: Continuation, tokens: Sequence[int], reader: Reader
    ) -> None:
        """Give the reader tokens that came without log probabilities."""
        for token in tokens:
            is_scored = request.spec.logprobs is not None
            if not reader.take(
                token, await self._score(request, token, reader) if is_scored else None
            ):
                return
            request = request._replace(generated=[*request.generated, token])

    async def _score(self, request: Continuation, token: int, reader: Reader) -> Logprobs:
        """Find a token among the alternatives to a whole character, which it does report."""
        body = self._body(request) | {"n_predict": 1, "temperature": 0, "repeat_last_n": 0}
        body["logit_bias"] = [[self._split.whole_token, ALLOWED_BIAS]]
        count = 64
        while True:
            answer = await self._ask(body | {"n_probs": count}, reader)
            top = _top(answer["completion_probabilities"][0])
            if token in dict(top) or len(top) < count:
                return Logprobs.of(dict(top).get(token), top, request.spec.logprobs or 0)
            count *= 32

    async def _ask(self, body: dict[str, Any], reader: Reader) -> Any:
        answer = await self._http.json("/completion", body)
        reader.is_heard = True
        if not answer["tokens"]:
            raise EngineError("it made no token")
        return answer

    def _prompt(self, request: Continuation) -> object:
        if not request.images:
            return request.prompt
        text = self._text.of(request.spec.prompt, request.generated, self._marker)
        return _with_images(text, request.images)

    def _bias(self, request: Continuation) -> dict[int, float]:
        """Return the job's bias, with the server's frequency penalty on the prompt undone."""
        spec, bias = request.spec, dict(request.spec.logit_bias)
        for token, count in Counter(spec.prompt if spec.frequency_penalty else ()).items():
            if not (request.images and token == self._text.placeholder):
                bias[token] = bias.get(token, 0.0) + spec.frequency_penalty * count
        return bias

    def _body(self, request: Continuation) -> dict[str, Any]:
        spec = request.spec
        # The server has no min_tokens, so those tokens are a request of their own.
        bans = [[token, False] for token in request.eos_ids] if request.min_tokens else []
        # Every field is sent, since the server's command line sets those that are left out.
        return {
            "prompt": self._prompt(request),
            "n_predict": request.min_tokens or request.max_tokens,
            "samplers": ["penalties", "top_k", "temperature", "top_p", "min_p"],
            "temperature": spec.temperature,
            "top_p": spec.top_p,
            # Without a cut, it takes a softmax of the whole vocabulary even for a greedy token.
            "top_k": spec.top_k if spec.temperature else 1,
            "min_p": spec.min_p,
            "mirostat": 0,
            "dynatemp_range": 0,
            "seed": request.seed(),
            "presence_penalty": spec.presence_penalty,
            "frequency_penalty": spec.frequency_penalty,
            "repeat_penalty": spec.repetition_penalty,
            "repeat_last_n": len(spec.prompt) + spec.max_tokens if _penalises(spec) else 0,
            "logit_bias": [*self._bias(request).items(), *bans],
            # Its ignore_eos would ban EOS. Where a job goes on beyond one, it is asked again.
            "ignore_eos": False,
            "stop": [],
            "n_probs": 0 if spec.logprobs is None else max(1, spec.logprobs),
            "post_sampling_probs": False,
            "return_tokens": True,
            "response_fields": RESPONSE_FIELDS,
            "chat_parser": NO_PARSER,
            "lora": self._lora,
            # The server has one cache for all keys, and a quick answer would tell a key what
            # another has sent.
            **({} if self._may_cache and not spec.cache_scope else {"cache_prompt": False}),
        }


def _penalises(spec: JobSpec) -> bool:
    return bool(spec.presence_penalty or spec.frequency_penalty or spec.repetition_penalty != 1)


def _with_images(text: str, images: Sequence[EngineImage]) -> dict[str, Any]:
    return {"prompt_string": text, "multimodal_data": [i.url.partition(",")[2] for i in images]}


def _logprobs(event: Any, count: int | None) -> Logprobs | None:
    if count is None or not (scored := event.get("completion_probabilities")):
        return None
    return Logprobs.of(scored[0]["logprob"], _top(scored[0]), count)


def _top(scored: Any) -> list[tuple[int, float]]:
    return [(each["id"], each["logprob"]) for each in scored["top_logprobs"]]


def _find_adapter(wanted: str, loaded: list[dict[str, Any]], model_id: str) -> dict[str, Any]:
    """Find an adapter by its path or, as the engine may be on another machine, its file's name."""
    found = [each for each in loaded if each["path"] == wanted]
    found = found or [
        each for each in loaded if PurePath(each["path"]).name == PurePath(wanted).name
    ]
    if len({each["path"] for each in found}) != 1:
        listed = ", ".join([model_id, *(each["path"] for each in loaded)])
        raise RefusedError(f"it has no model {wanted}, only {listed}")
    return found[0]


class LlamaServerLauncher:
    how_to_install = "`conda install -c conda-forge llama.cpp` or `brew install llama.cpp`"

    def __init__(self, settings: WorkerSettings):
        self._settings = settings
        self._extra = split_arguments(settings.engine_args, RESERVED)
        if (settings.concurrency or 0) > MAX_SLOTS:
            raise StartError(f"llama-server has at most {MAX_SLOTS} slots: {settings.concurrency}")
        self._adapters = [find_gguf_adapter(*each) for each in adapters_of(settings).items()]
        if odd := [file for file in self._adapters if {":", ","} & set(str(file))]:
            raise StartError(f"llama-server cannot take {odd[0]}: move it to a path without : or ,")
        self._file = find_gguf(settings.model, settings.revision)
        self.model = str(self._file)
        self._embeds = task_of(settings, self._file) == "embed"
        self._longest, self._token_bytes = _shape(self._file, settings.dtype)
        beside = (settings.model, settings.revision, self._file, self._extra)
        self._projector = None if self._embeds else find_projector(*beside)
        files = filter(None, [*parts_of(self._file), self._projector])
        self._fixed_bytes = WORKSPACE_BYTES + sum(each.stat().st_size for each in files)
        usual_input = min(self._longest, MAX_USUAL_INPUT) if self._embeds else None
        self._slots, self._context = self._size(settings.context or usual_input)

    @staticmethod
    def find(device: str) -> str | None:
        folders = programs.search_path(f"llama.cpp-{VERSION}{'-cuda' * gpus.is_nvidia(device)}")
        return shutil.which("llama-server", path=os.pathsep.join(folders))

    @staticmethod
    def install(device: str) -> None:
        if gpus.is_nvidia(device):
            programs.install("llama.cpp", f"=={VERSION}[build=cuda*]", "-cuda")
        else:  # Linux's build for the CPU has Vulkan too, and macOS's first choice has Metal.
            programs.install(
                "llama.cpp", f"=={VERSION}" + "[build=cpu*]" * (sys.platform == "linux")
            )

    def least_bytes(self) -> int:
        settings = self._settings
        context = settings.context or min(self._longest, MIN_USUAL_CONTEXT)
        tokens = settings.kv_tokens or context * (settings.concurrency or 1)
        return self._fixed_bytes + tokens * self._token_bytes

    def command(self, socket: Path, key: str) -> Command:
        settings = self._settings
        cache_type = {"float32": "f32", "bfloat16": "bf16"}.get(settings.dtype)
        chosen: dict[str, object] = {
            "--host": socket,
            "--model": self._file,
            "--mmproj": self._projector,
            "--parallel": self._slots,
            # Each slot has its own part. In a pool that they share, one job too many fails all.
            "--ctx-size": self._slots * self._context,
            # Its cache in host memory would take 8 GiB beyond the share. It also restores another
            # key's prompt for a request that asks for no cache, which shows in the timing.
            "--cache-ram": "0",
            "--alias": NO_HOST_CACHE,
            "--ctx-checkpoints": CHECKPOINTS_PER_SLOT,
            "--threads": settings.threads,
            "--batch-size": settings.step_tokens,
            "--cache-type-k": cache_type,
            "--cache-type-v": cache_type,
            # Its flash attention rounds keys and values to 16 bits.
            "--flash-attn": settings.dtype == "float32" and "off",
            "--device": settings.device == "cpu" and "none",
            # Each request asks for its own. With --lora-init-without-apply, all would be applied.
            "--lora-scaled": ",".join(f"{file}:0" for file in self._adapters),
        }
        if self._embeds:
            # An input must fit one step whole.
            step = max(settings.step_tokens or 0, self._context)
            chosen |= {"--batch-size": step, "--ubatch-size": step}
        program = self.find(settings.device) or "llama-server"
        line = [program, *flags(chosen), "--no-webui", *["--embeddings"] * self._embeds]
        line += ["--no-mmproj-offload"] * bool(self._projector and settings.device == "cpu")
        return Command([*line, *self._extra], {"LLAMA_API_KEY": key})

    def is_stepping(self, engine: httpx2.Client) -> bool:
        """Its loop answers /slots between two steps, where another thread answers /health."""
        has_projector = self._projector or any(map(NAMES_PROJECTOR.match, self._extra))
        patience = IMAGE_PATIENCE if has_projector else 1
        engine.get("/slots", timeout=patience * (engine.timeout.read or 0) or None)
        return True

    def _size(self, asked_context: int | None) -> tuple[int, int]:
        """Choose the slots and each one's context. It has no flag for a share of memory."""
        settings = self._settings
        if (asked_context or 0) > self._longest:
            raise StartError(f"--context {asked_context} is beyond the model's {self._longest}")
        on_gpu = bool(gpus.numbers_of(settings.device))
        share = settings.memory_fraction * sum(gpus.memory_of(settings.device))
        # The host's memory is everyone's, so half of what is spare there stays free.
        spare = (share - self._fixed_bytes) / (1 if on_gpu else 2)
        pool = settings.kv_tokens or max(0, int(spare // self._token_bytes))
        context = pool // (settings.concurrency or USUAL_CPU_SLOTS)
        if not settings.kv_tokens:
            context = max(context // 256 * 256, MIN_USUAL_CONTEXT)
        context = asked_context or max(1, min(self._longest, context))
        usual = min(pool // context, USUAL_GPU_SLOTS if on_gpu else USUAL_CPU_SLOTS)
        return settings.concurrency or max(1, usual), context


def _shape(file: Path, dtype: str) -> tuple[int, int]:
    """Return the model's context, and a token's KV bytes as if no layer had a window."""
    metadata = read_metadata(file)

    def largest(name: str, default: int) -> int:
        value: Any = metadata.get(f"{metadata.get('general.architecture')}.{name}")
        values = value if isinstance(value, list) else [value]  # Some models give one a layer.
        return max((each for each in values if isinstance(each, int)), default=0) or default

    heads = largest("attention.head_count", 1)
    head_size = largest("attention.key_length", largest("embedding_length", 128) // heads)
    values = 2 * largest("block_count", 1) * largest("attention.head_count_kv", heads) * head_size
    token_bytes = max(1, values) * (4 if dtype == "float32" else 2)
    return largest("context_length", MIN_USUAL_CONTEXT), token_bytes
