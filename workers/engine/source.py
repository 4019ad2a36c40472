"""The built-in token source: a model loaded into an engine that is sized for its device."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.jobs.spec import ABILITIES, IMAGE_ABILITIES, JobSpec
from tokenspool.tasks.models.model import Model as Description
from tokenspool.tasks.models.model import Offer
from tokenspool.tasks.models.token_bytes import TokenBytes
from tokenspool.workers.checkpoints.description import describe_model
from tokenspool.workers.checkpoints.files import base_of, fetch_weights, find_model
from tokenspool.workers.checkpoints.gguf.description import describe_gguf
from tokenspool.workers.engine.drafts import loading as drafting
from tokenspool.workers.engine.drafts.model import DraftModel
from tokenspool.workers.engine.drafts.speculator import Speculation
from tokenspool.workers.engine.engine import Engine
from tokenspool.workers.engine.generation import Generation
from tokenspool.workers.engine.loading.adapter import Adapter
from tokenspool.workers.engine.loading.checkpoint import Checkpoint
from tokenspool.workers.engine.loading.errors import NeedsOtherEngineError, UnsupportedModelError
from tokenspool.workers.engine.loading.exactness import load_exactly
from tokenspool.workers.engine.loading.gpu_faults import check_devices, explain, is_triton_error
from tokenspool.workers.engine.loading.loader import (
    LoadedModel,
    LoadOptions,
    Shard,
    load_from,
    open_checkpoint,
    prepare,
)
from tokenspool.workers.engine.loading.snapshot import Prepared, Snapshot
from tokenspool.workers.engine.memory.budget import in_units
from tokenspool.workers.engine.memory.devices import (
    is_out_of_memory,
    meter_for,
    return_free_blocks,
    return_freed_memory,
)
from tokenspool.workers.engine.memory.sizing import Sizing, StepPeaks, size_engine
from tokenspool.workers.engine.models.config import context_length, has_longrope
from tokenspool.workers.engine.models.interface import Model
from tokenspool.workers.engine.pages import PAGE_TOKENS
from tokenspool.workers.engine.quantization.recipes import LABELS
from tokenspool.workers.engine.results import Failure, Output
from tokenspool.workers.engine.text import Vocabulary
from tokenspool.workers.engine.vision.encoder import ImageEncoder
from tokenspool.workers.engine.vision.loading import add_tower
from tokenspool.workers.engine.vision.prompt import PromptImages
from tokenspool.workers.hardware import check_gpus, count_cores, parse_device

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
MIN_PREFILL_TOKENS = 16
# At about this depth, a small model's attention takes as long as the rest of a prompt's token.
CPU_DOUBLING_CONTEXT = 3072
GRAMMARS_AFTER = 2  # seconds
PLAIN_CURE = "try --kernels plain, or --engine vllm"


class BuiltinSource:
    def __init__(self, folder: Path, settings: WorkerSettings):
        devices = choose_devices(settings.device)
        self._device = devices[0]
        self._gpus = [meter_for(device) for device in devices if device.type == "cuda"]
        self._torch_threads = threads = settings.threads or count_cores()
        check_devices(devices)
        self.enter_thread()
        with self._gpu_faults_explained():
            (loaded, self.model, peaks), save = _prepare(folder, settings, devices, threads)
        model, is_exact = loaded.model, loaded.is_exact
        tokenizer = Tokenizer.from_str(self.model.identity.tokenizer)
        speculation = Speculation() if drafting.may_draft(is_exact, settings) else None
        if speculation and settings.draft_model:
            loaded, speculation = _add_draft_model(loaded, tokenizer, settings, threads)
        if loaded.is_native:
            # The native kernels have their own threads. torch's would only spin beside them.
            self._torch_threads = 1
            self.enter_thread()
        start = partial(_start_engine, settings=settings, speculation=speculation, peaks=peaks)
        self._encoder: ImageEncoder | None = None
        self._step_seconds = 0.0
        with self._gpu_faults_explained():
            if vision := self.model.name.vision:
                try:
                    self._encoder, seeing = add_tower(loaded, folder, vision, threads)
                    (self._engine, sizing), loaded = start(seeing), seeing
                except StartError as error:
                    log.warning("This worker takes no images. %s", error)
                    self._encoder = None
                    return_freed_memory()
            if not self._encoder:
                self._engine, sizing = start(loaded)
        _check_context(sizing.context_length, loaded, settings)
        abilities = ABILITIES + IMAGE_ABILITIES * bool(self._encoder)
        self.slots = sizing.concurrency
        self.offer = Offer(sizing.context_length, abilities=abilities)
        self._vocabulary = Vocabulary(tokenizer, loaded.vocabulary_size)
        self._token_bytes = TokenBytes(tokenizer)
        # Built on first use, this would stall a batch. After a quick start, a job waits already.
        if save:
            self._prepare_grammars()
            save()
        else:
            later = threading.Timer(GRAMMARS_AFTER, self._prepare_grammars)
            later.daemon = True
            later.start()
        self._facts = {
            "device": "+".join(map(str, devices)),
            "dtype": str(model.kernels.dtype).removeprefix("torch."),
            "quantization": loaded.quantization or None,
            "forward": model.name,
            "kernels": model.kernels.name,
            "exact": is_exact,
            "threads": threads,
            "speculate": "lookup" if speculation else "off",
            "draft_model": (speculation and settings.draft_model) or None,
            "weights_bytes": loaded.weights_bytes,
            "kv_bytes": sizing.kv_bytes,
            "kv_tokens": sizing.kv_tokens,
        }
        how = (
            "%(dtype)s on %(device)s, %(forward)s forward, %(kernels)s kernels, %(threads)d threads"
        )
        weights = "%(quantization)s and " if loaded.quantization else ""
        log.info("Loaded in " + weights + how + ", exact" * is_exact, self._facts)
        log.info("%s", sizing.describe())

    def _prepare_grammars(self) -> None:
        with contextlib.suppress(Exception):  # Then only jobs with a grammar fail.
            self._vocabulary.for_grammars()
        return_free_blocks()

    @contextlib.contextmanager
    def _gpu_faults_explained(self) -> Iterator[None]:
        """Refuse in one line what the self-check cannot fall back from.

        Triton compiles a kernel anew for other shapes, and a bad kernel ends the CUDA context.
        """
        try:
            yield
        except Exception as error:
            if isinstance(error, StartError) or not (self._gpus or is_triton_error(error)):
                raise
            raise StartError(f"{self._device} failed: {explain(error)}; {PLAIN_CURE}") from error

    def prepare(
        self,
        key: Hashable,
        spec: JobSpec,
        logged: list[int],
        priority: int,
        crashes: int = 0,
        read_image: Callable[[str], bytes] | None = None,
    ) -> Generation:
        images = None
        if spec.images:
            if not (self._encoder and read_image):
                raise ValueError("this worker takes no images")
            images = PromptImages(spec, self._encoder, read_image)
        return Generation(
            key, spec, self._vocabulary, self.model.identity.eos_ids, logged, priority, images
        )

    def token_bytes(self, token_id: int) -> bytes:
        return self._token_bytes(token_id)

    def report(self) -> dict[str, Any]:
        scheduler = self._engine.scheduler
        pages, windows = scheduler.pages, scheduler.windows
        # With two pools, the fuller one is what holds jobs up.
        pools = [pages, windows.pages] if windows else [pages]
        used = max((p.count - p.free) * pages.count // p.count for p in pools) * PAGE_TOKENS
        report = self._facts | {"kv_tokens_used": used, "kv_preemptions": scheduler.preemptions}
        if drafts := self._engine.speculator:
            report |= {"draft_tokens": drafts.drafted, "draft_tokens_accepted": drafts.accepted}
        if self._encoder:
            report["images_encoded"] = self._encoder.encoded
        return report | ({"gpu_bytes": sum(gpu.held() for gpu in self._gpus)} if self._gpus else {})

    def prompt_progress(self) -> dict[Any, tuple[int, int]]:
        sequences = list(self._engine.scheduler.sequences)
        return {s.key: (s.computed, len(s.tokens)) for s in sequences if s.uncomputed > 1}

    def enter_thread(self) -> None:
        set_up_thread(self._device, self._torch_threads)

    @property
    def busy(self) -> bool:
        return self._engine.busy

    def add(self, prepared: Generation) -> None:
        self._engine.add(prepared)

    def remove(self, key: Hashable) -> None:
        self._engine.remove(key)

    def step(self) -> list[Output | Failure]:
        if self._encoder:
            self._encoder.tower.take_turn(self._step_seconds)
        started = time.perf_counter()
        try:
            return self._engine.step()
        except Exception as error:
            if is_triton_error(error):
                raise RuntimeError(f"{explain(error)}; {PLAIN_CURE}") from error
            raise
        finally:
            self._step_seconds = time.perf_counter() - started


def set_up_thread(device: torch.device, threads: int) -> None:
    # Both of these belong to the thread that sets them.
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)


def choose_devices(device: str) -> list[torch.device]:
    present = torch.cuda.device_count()
    numbers = [0][:present] if device == "auto" else parse_device(device)
    check_gpus(numbers, present)
    return [torch.device("cuda", number) for number in numbers] or [torch.device("cpu")]


def open_model(
    folder: Path, settings: WorkerSettings, devices: list[torch.device], threads: int = 1
) -> tuple[Checkpoint, LoadOptions, Adapter | None]:
    """Raise every refusal that needs no weights, and return what `load_from` takes."""
    kernel_dir = Path(settings.kernel_dir).expanduser()
    options = LoadOptions(
        device=devices[0],
        more_devices=tuple(devices[1:]),
        memory_fraction=settings.memory_fraction,
        kernel_dir=kernel_dir,
        dtype=settings.dtype,
        kernels=settings.kernels,
        threads=threads,
        quantize=settings.quantize or "",
    )
    base = base_of(folder)
    with refusals_explained(settings):
        checkpoint = open_checkpoint(base.folder if base else folder)
        adapter = Adapter(folder) if base else None
        prepare(checkpoint, options, adapter)
        if (settings.context or 0) > (most := context_length(checkpoint.config)):
            beyond = f"--context {settings.context} is beyond the model's {most}"
            if has_longrope(checkpoint.config):
                raise NeedsOtherEngineError(f"{beyond}, its short LongRoPE context")
            raise StartError(beyond)
    return checkpoint, options, adapter


def _prepare(
    folder: Path, settings: WorkerSettings, devices: list[torch.device], threads: int
) -> tuple[Prepared, Callable[[], object] | None]:
    """Load a model. Unless it came from its snapshot, also return how to save one."""
    if devices == [CPU] and (found := Snapshot(folder, settings).load(threads)):
        name = replace(found.description.name, id=settings.served_name)
        return found._replace(description=replace(found.description, name=name)), None
    opened = open_model(folder, settings, devices, threads)
    fetch_weights(settings.model, folder)
    snapshot = Snapshot(folder, settings)
    with refusals_explained(settings):
        loaded = load_exactly(partial(load_from, *opened))
    if reason := _slow_on_gpu(loaded.model):
        log.warning("%s will be slow here, as %s; try an outside --engine", settings.model, reason)
    loaded = replace(loaded, context_length=settings.context or loaded.context_length)
    snapshot.accept(loaded)
    prepared = Prepared(loaded, _describe(folder, settings, loaded), {})
    return prepared, partial(snapshot.save, prepared)


def _describe(folder: Path, settings: WorkerSettings, loaded: LoadedModel) -> Description:
    if folder.is_file():
        model = describe_gguf(folder, settings.served_name)
    else:
        model = describe_model(folder, settings.served_name, loaded.vocabulary_size)
    if not settings.quantize:
        return model
    return replace(model, identity=replace(model.identity, quantization=LABELS[settings.quantize]))


def _add_draft_model(
    loaded: LoadedModel, tokenizer: Tokenizer, settings: WorkerSettings, threads: int
) -> tuple[LoadedModel, Speculation]:
    """Load --draft-model as any other model. Return both models' sizes, and how to draft."""
    own = replace(settings, model=settings.draft_model, name=None, revision=None, context=None)
    try:
        files = find_model(own.model)
        (draft, described, _), save = _prepare(files, own, [loaded.model.kernels.device], threads)
        its_tokenizer = Tokenizer.from_str(described.identity.tokenizer)
    except StartError as error:
        # No other engine would draft for this one.
        raise StartError(f"--draft-model: {error}") from error
    drafting.check_vocabulary(tokenizer, its_tokenizer, settings)
    if save:
        save()
    log.info("Drafting with %s, %s of weights", own.model, in_units(draft.weights_bytes))
    shard, *others = loaded.shards
    weights = shard.weights_bytes + draft.weights_bytes
    both = Shard(shard.device, weights, shard.kv.with_draft(draft.kv))
    shared_ids = min(loaded.vocabulary_size, draft.vocabulary_size)
    small = DraftModel(draft.model, draft.context_length, shared_ids)
    return replace(loaded, shards=(both, *others)), Speculation(small)


@contextlib.contextmanager
def refusals_explained(settings: WorkerSettings) -> Iterator[None]:
    """Turn a loader's refusal into one line. Its cause tells whether another engine would do."""
    try:
        yield
    except NeedsOtherEngineError as error:
        raise StartError(f"the built-in engine cannot serve {settings.model}: {error}") from error
    except UnsupportedModelError as error:
        raise StartError(f"cannot serve {settings.model}: {error}") from error


def _slow_on_gpu(model: Model) -> str | None:
    if model.kernels.device.type != "cuda":
        return None
    if model.name != "fused":
        return "its layers run through Python at every token"
    return None if model.kernels.name.endswith("graphs") else "it runs without CUDA graphs"


def _start_engine(
    loaded: LoadedModel, settings: WorkerSettings, speculation: Speculation | None, peaks: StepPeaks
) -> tuple[Engine, Sizing]:
    """Size the engine and allocate its pool, a smaller one if memory has gone in the meantime."""
    measure = partial(
        size_engine,
        loaded,
        memory_fraction=settings.memory_fraction,
        kv_tokens=settings.kv_tokens,
        concurrency=settings.concurrency,
        step_tokens=settings.step_tokens,
        min_context=settings.context or 0,
    )
    sizing = measure(known_peaks=peaks)
    # On a CPU, a full step of prompt would stop every stream for ten tokens' time.
    on_gpu = loaded.model.kernels.device.type == "cuda"
    beside = None if on_gpu else max(MIN_PREFILL_TOKENS, sizing.step_tokens * 3 // 32)
    while True:
        try:
            engine = Engine(
                loaded.model,
                sizing.kv_tokens,
                sizing.step_tokens,
                max_prefill_tokens=beside,
                window_tokens=sizing.window_tokens,
                doubling_context=math.inf if on_gpu else CPU_DOUBLING_CONTEXT,
                speculation=speculation,
                warms_up=on_gpu and loaded.model.name == "fused",
                mutual_rows=loaded.mutual_rows,
            )
            return engine, sizing
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        problem = f"Memory ran out for a KV pool of {sizing.kv_tokens:,} tokens"
        smaller = sizing.retreat(loaded.kv.window, settings.context or 0)
        if not smaller or settings.kv_tokens:
            raise StartError(
                f"{problem} ({in_units(sizing.kv_bytes)}). Stop other programs on the device, or"
                " give a lower --kv-tokens or --context."
            )
        # Measuring again leaves room for a step beside whatever has taken the memory.
        sizing = min(smaller, measure(), key=lambda each: each.kv_bytes)
        log.warning("%s; trying %s", problem, f"{sizing.kv_tokens:,}")


def _check_context(fits: int, loaded: LoadedModel, settings: WorkerSettings) -> None:
    """Refuse a --context that the KV pool cannot hold, and warn if memory cut the model's own."""
    if fits < loaded.context_length and settings.context:
        raise StartError(f"--context {settings.context} is beyond the KV pool's {fits} tokens")
    if fits < loaded.context_length and not settings.kv_tokens:
        log.warning("The KV pool is short of the model's context; jobs may have %d tokens", fits)
