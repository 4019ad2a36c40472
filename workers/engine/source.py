"""The built-in token source: a model loaded into an engine that is sized for its device."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.jobs.spec import ABILITIES, IMAGE_ABILITIES, JobSpec
from tokenspool.tasks.models.model import Offer
from tokenspool.tasks.models.token_bytes import TokenBytes
from tokenspool.workers.engine.drafts import loading as drafting
from tokenspool.workers.engine.drafts.speculator import Speculation
from tokenspool.workers.engine.generation import Generation
from tokenspool.workers.engine.loading.gpu_faults import check_devices, explain, is_triton_error
from tokenspool.workers.engine.loading.opening import (
    add_draft_model,
    choose_devices,
    prepare_model,
    set_up_thread,
)
from tokenspool.workers.engine.memory.devices import (
    meter_for,
    return_free_blocks,
    return_freed_memory,
)
from tokenspool.workers.engine.pages import PAGE_TOKENS
from tokenspool.workers.engine.results import Failure, Output
from tokenspool.workers.engine.start import check_context, start_engine
from tokenspool.workers.engine.text import Vocabulary
from tokenspool.workers.engine.vision.encoder import ImageEncoder
from tokenspool.workers.engine.vision.loading import add_tower
from tokenspool.workers.engine.vision.prompt import PromptImages
from tokenspool.workers.hardware import count_cores

log = logging.getLogger(__name__)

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
            (loaded, self.model, peaks), save = prepare_model(folder, settings, devices, threads)
        model, is_exact = loaded.model, loaded.is_exact
        tokenizer = Tokenizer.from_str(self.model.identity.tokenizer)
        speculation = Speculation() if drafting.may_draft(is_exact, settings) else None
        if speculation and settings.draft_model:
            loaded, speculation = add_draft_model(loaded, tokenizer, settings, threads)
        if loaded.is_native:
            # The native kernels have their own threads. torch's would only spin beside them.
            self._torch_threads = 1
            self.enter_thread()
        start = partial(start_engine, settings=settings, speculation=speculation, peaks=peaks)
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
        check_context(sizing.context_length, loaded, settings)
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
