"""Starting a worker. What can fail quickly is tried before torch takes its seconds to load."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.monitoring.readiness import Trouble, TroubleReporter
from tokenspool.tasks.redis.client import RedisClient
from tokenspool.tasks.start import connect_to_serve
from tokenspool.workers.checkpoints.task import embeds
from tokenspool.workers.hardware import has_gpu_driver, parse_device
from tokenspool.workers.serving.source import SteppedSource, StreamingSource

# Importing torch can keep the other threads from running for seconds.
LOADING_SECONDS = 15

# Libraries read these when they are imported.
ENVIRONMENT = {
    # OpenMP threads that spin between calls take the cores from the kernels, Redis and the API.
    "GOMP_SPINCOUNT": "1000",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def run_worker(settings: WorkerSettings) -> NoReturn:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))  # It holds no job yet.
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if settings.device != "auto":
        parse_device(settings.device)
    redis = connect_to_serve(settings)

    with _marked_loading(Registry(redis), settings.served_name):
        source = _load(settings) if settings.engine == "builtin" else _attach(settings, redis)
        from tokenspool.workers.serving.service import serve
    serve(source, redis, settings)


def _load(settings: WorkerSettings) -> SteppedSource:
    from tokenspool.workers.checkpoints.files import find_model

    folder = find_model(settings.model, settings.revision)
    on_gpu = has_gpu_driver() if settings.device == "auto" else parse_device(settings.device)
    if not on_gpu and settings.kernels != "triton":
        # transformers has torch import it wherever it is installed, for 75 MB.
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]

    if embeds(settings, folder):
        from tokenspool.workers.pooling.loading import load_embedding_model

        return load_embedding_model(folder, settings)

    from tokenspool.workers.engine.source import BuiltinSource

    return BuiltinSource(folder, settings)


def _attach(settings: WorkerSettings, redis: RedisClient) -> StreamingSource:
    # transformers imports torch wherever it is installed, for seconds and 200 MB.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    from tokenspool.workers.checkpoints.adapters import apply_adapter
    from tokenspool.workers.outside.description import describe_without_weights, with_task
    from tokenspool.workers.outside.start import attach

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
def _marked_loading(registry: Registry, name: str) -> Iterator[None]:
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
