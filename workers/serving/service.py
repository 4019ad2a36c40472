"""A worker's life once its model is loaded: start the threads, watch them, hand the jobs back."""

import gc
import logging
import os
import re
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import NoReturn

from tokenspool.errors import StartError, first_line
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.conversions.format2 import adopt_jobs
from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.jobs.leases import Leases
from tokenspool.tasks.jobs.reaper import start_reaper
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.models.model import Model
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.monitoring.readiness import Trouble, TroubleReporter
from tokenspool.tasks.redis.address import RedisAddress
from tokenspool.tasks.redis.broker import Dispatcher, create_celery
from tokenspool.tasks.redis.client import RedisClient
from tokenspool.workers.serving.celery_events import start_celery_events
from tokenspool.workers.serving.consumer import consume
from tokenspool.workers.serving.heartbeat import Heartbeat
from tokenspool.workers.serving.readiness import WorkerReadiness
from tokenspool.workers.serving.runner import Runner
from tokenspool.workers.serving.slots import Slots
from tokenspool.workers.serving.source import Sink, SteppedSource, StreamingSource

log = logging.getLogger(__name__)

WATCH_EVERY = 0.25
# A supervisor kills a worker ten seconds after telling it to stop.
SNAPSHOT_SECONDS = 8
# The garbage collector's first threshold, which is above the objects that a full step makes. With
# Python's 700, each step would collect several times.
YOUNG_OBJECTS = 10_000


def calm_garbage_collector() -> None:
    """Keep collections few and short, since each one stalls every stream."""
    gc.collect()
    gc.freeze()  # What was imported stays for good.
    gc.set_threshold(YOUNG_OBJECTS)


def serve(
    source: SteppedSource | StreamingSource, redis: RedisClient, settings: WorkerSettings
) -> NoReturn:
    # With the default of 5 ms, a busy engine thread delays each claim by tens of milliseconds.
    sys.setswitchinterval(0.001)
    calm_garbage_collector()
    name = replace(source.model.name, truncation=settings.truncation)
    source.model = replace(source.model, name=name)
    host = re.sub(r"[^\w.-]", "-", socket.gethostname())
    worker = f"{host}-{os.getpid()}-{secrets.token_hex(2)}"
    app = create_celery(RedisAddress.parse(settings.redis_url))
    dispatcher, store = Dispatcher(app), Store(redis)
    # A joined worker may send no message. The others' heartbeats find the jobs that it hands back.
    send = (lambda _: None) if redis.is_joined else dispatcher.send
    leases = Leases(redis, source.model.queue, source.offer, worker, send)
    runner = source if isinstance(source, StreamingSource) else Runner(source)
    slots = Slots(source, runner, store, leases, settings.low_slots)
    # Why to stop: a fault, or None when asked to. A signal handler may use this kind of queue.
    endings: SimpleQueue[str | None] = SimpleQueue()
    reporter = TroubleReporter(redis, source.model.name.id)
    readiness = WorkerReadiness(redis, partial(_engine_trouble, runner), reporter)
    heartbeat = Heartbeat(source, slots, leases, redis, readiness)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: endings.put(None))
    with suppress(RedisAwayError):  # In an outage, the first heartbeat publishes the model.
        _warn_of_rivals(Registry(redis), source.model)
        heartbeat.publish()
        if not redis.is_joined and (adopted := adopt_jobs(redis, source.model, settings.model)):
            log.info("%d jobs that an earlier release accepted now wait for this model", adopted)
    if settings.celery_events:
        start_celery_events(settings, source, slots, store, leases)
    _start("engine", partial(runner.run, Sink(slots.writer.deliver, slots.set_capacity)), endings)
    _start("writer", slots.writer.run, endings)
    _start("slots", slots.run, endings)
    _start("consumer", partial(consume, app, worker, slots.fill), endings)
    _start("heartbeat", heartbeat.run, endings)
    if not redis.is_joined:
        start_reaper(redis, dispatcher, in_worker=True)
    log.info("Worker %s serves %s with %d slots", worker, source.model.name.id, source.slots)

    fault = _watch(runner, endings, settings.step_timeout)
    heartbeat.stopped = True
    if fault:
        log.error("Giving up: %s", fault)
    try:
        log.info("Handed back %d jobs", slots.give_up("worker_failed" if fault else "released"))
        reporter.report(Trouble("it stopped on a fault", fault) if fault else None)
        if not fault:
            _finish_snapshots()
    except RedisAwayError as error:
        log.warning("The jobs' leases will lapse instead of being handed back: %s", error)
    finally:
        # The engine's thread may be inside a step that never returns.
        os._exit(1 if fault else 0)


def _finish_snapshots() -> None:
    """Wait for those being written, or a model that is soon unloaded would never get one."""
    give_up_at = time.monotonic() + SNAPSHOT_SECONDS
    for thread in threading.enumerate():
        if thread.name == "snapshot":
            thread.join(max(0, give_up_at - time.monotonic()))


def _warn_of_rivals(registry: Registry, model: Model) -> None:
    rival = registry.catalog().models.get(model.name.id)
    if rival and rival.workers and rival.queue != model.queue:
        log.warning(
            "Other workers serve %s with other weights or another tokenizer, and new jobs go only"
            " to the newest kind. To share the work, give all the same --revision.",
            model.name.id,
        )


def _start(name: str, work: Callable[[], None], endings: SimpleQueue[str | None]) -> None:
    def run() -> None:
        try:
            work()
            endings.put(f"the {name} stopped")
        except StartError as error:
            endings.put(str(error))
        except BaseException as error:
            log.error("The %s failed", name, exc_info=error)
            endings.put(f"the {name} failed: {first_line(error)}")

    threading.Thread(target=run, name=name, daemon=True).start()


def _engine_trouble(runner: Runner | StreamingSource) -> Trouble | None:
    return None if isinstance(runner, Runner) else runner.trouble


def _watch(
    runner: Runner | StreamingSource, endings: SimpleQueue[str | None], step_timeout: float
) -> str | None:
    step, stalled = None, 0.0
    while stalled < step_timeout:
        before = time.monotonic()
        try:
            return endings.get(timeout=WATCH_EVERY)
        except Empty:
            if not isinstance(runner, Runner):
                continue  # It watches its engine itself, and outlives a hang.
            # Time in which the whole process was frozen is no sign of a hang.
            waited = min(time.monotonic() - before, 2 * WATCH_EVERY)
            stalled = stalled + waited if step is not None and step == runner.step else 0.0
            step = runner.step
    return f"a step has taken over {step_timeout:g} s (--step-timeout)"
