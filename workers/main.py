"""Starting a worker. What can fail quickly is tried before torch takes its seconds to load."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.monitoring.readiness import Trouble, TroubleReporter
from tokenspool.tasks.redis.client import RedisClient
from tokenspool.tasks.start import connect_to_serve
from tokenspool.workers.checkpoints.task import task_of
from tokenspool.workers.choice import (
    Choice,
    choose_after_refusal,
    choose_engine,
    engine_of_open_jobs,
)
from tokenspool.workers.hardware import has_gpu_driver, parse_device
from tokenspool.workers.serving.source import SteppedSource, StreamingSource

log = logging.getLogger(__name__)

ATTACHING_OPTIONS = ("engine_key", "engine_model", "engine_quantization")
# Importing torch can keep the other threads from running for seconds.
LOADING_SECONDS = 15

# Libraries read these when they are imported.
ENVIRONMENT = {
    # OpenMP threads that spin between calls take the cores from the kernels, Redis and the API.
    "GOMP_SPINCOUNT": "1000",
    "OPENBLAS_NUM_THREADS": "1",
    # Otherwise asking whether there is a GPU starts CUDA, after which no fork can use one.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def prepare_imports(with_torch: bool, with_triton: bool | None = None) -> None:
    """Keep out what is of no use. By default, Triton is of use where there is a GPU.

    transformers imports both wherever they are installed: torch for seconds and 200 MB, and
    Triton for 75 MB.
    """
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    with_triton = has_gpu_driver() if with_triton is None else with_triton
    for name, is_wanted in (("torch", with_torch), ("triton", with_triton)):
        if not is_wanted:
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
        elif name in sys.modules and not sys.modules[name]:
            del sys.modules[name]


def run_worker(settings: WorkerSettings, is_chosen: bool = False) -> Choice:
    """Serve until the process ends. Return only if `--engine auto` chooses an outside engine.

    With `is_chosen`, a supervisor has found that the built-in engine is to try first.
    """
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))  # It holds no job yet.
    on_gpu = has_gpu_driver() if settings.device == "auto" else parse_device(settings.device)
    prepare_imports(not settings.is_outside, bool(on_gpu) or settings.kernels == "triton")
    redis = connect_to_serve(settings)

    with marked_loading(registry := Registry(redis), settings.served_name):
        source = (
            _attach(settings, redis)
            if settings.is_outside
            else _load(settings, registry, is_chosen)
        )
        if isinstance(source, Choice):
            return source
        from tokenspool.workers.serving.service import serve
    return serve(source, redis, settings)


def _load(settings: WorkerSettings, registry: Registry, is_chosen: bool) -> SteppedSource | Choice:
    """Load the built-in engine. It is chosen here, so that torch is imported only once."""
    from tokenspool.workers.checkpoints.files import find_model

    folder = find_model(settings.model, settings.revision)
    kept = None
    if settings.engine == "auto":
        kept = _until_answered(lambda: engine_of_open_jobs(registry, settings.served_name))
    if settings.engine == "auto" and not is_chosen:
        if (choice := choose_engine(settings, folder, kept)).settings.is_outside:
            return choice
        log.info("%s", choice)
    _warn_of_unused(settings, "the built-in engine", ATTACHING_OPTIONS)
    try:
        if task_of(settings, folder) != "generate":
            from tokenspool.workers.pooling.loading import load_pooling_model

            return load_pooling_model(folder, settings)

        from tokenspool.workers.engine.source import BuiltinSource

        return BuiltinSource(folder, settings)
    except StartError as error:
        return choose_after_refusal(settings, folder, error, kept)


def _until_answered(ask: Callable[[], str | None]) -> str | None:
    while True:
        with contextlib.suppress(RedisAwayError):
            return ask()
        time.sleep(1)


def _warn_of_unused(settings: WorkerSettings, engine: str, names: Iterable[str]) -> None:
    for flag in settings.given(names):
        log.warning("%s has no effect on %s", flag, engine)


def _attach(settings: WorkerSettings, redis: RedisClient) -> StreamingSource:
    from tokenspool.workers.checkpoints.adapters import apply_adapter
    from tokenspool.workers.outside.description import describe_without_weights, with_task
    from tokenspool.workers.outside.start import attach

    _warn_of_unused(settings, settings.engine, ["kernels"])
    settings = with_task(settings)
    model = describe_without_weights(settings)
    reporter = TroubleReporter(redis, settings.served_name)

    def report(trouble: Trouble | None) -> None:
        with contextlib.suppress(RedisAwayError):
            reporter.report(trouble)

    source = attach(*apply_adapter(model, settings), report)
    report(None)
    return source


@contextlib.contextmanager
def marked_loading(registry: Registry, name: str) -> Iterator[None]:
    """Tell the API that this model is on its way, so that requests for it are put off, not refused.

    Publishing the model takes the mark away, and so does a failure in here.
    """
    is_over = threading.Event()

    def mark(seconds: float) -> None:
        with contextlib.suppress(RedisAwayError):
            registry.mark_loading(name, seconds)

    def renew() -> None:
        while not is_over.wait(1):
            mark(LOADING_SECONDS)

    mark(LOADING_SECONDS)
    renewer = threading.Thread(target=renew, name="loading", daemon=True)
    renewer.start()
    try:
        try:
            yield
        finally:
            is_over.set()
            renewer.join()
    except BaseException:
        mark(0)
        raise
