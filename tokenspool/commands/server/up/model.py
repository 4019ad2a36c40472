"""One model under a supervisor: preparing it, following its orders, and saying what it wants."""

import logging
import math
import os
import signal
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from tokenspool.commands.server.up.child import CrashError, describe_ending
from tokenspool.commands.server.up.devices import ModelPlan
from tokenspool.commands.server.up.fork_server import Forked, ForkServer
from tokenspool.commands.server.up.memory import Need, devices_of, share_held
from tokenspool.commands.server.up.preparation import Prepared, measure, prepare
from tokenspool.commands.server.up.turns import Replica, Want
from tokenspool.commands.server.up.workers import LoadTimeoutError, OtherEngineError, Workers
from tokenspool.errors import StartError
from tokenspool.tasks.models.options import OF_THE_MODEL
from tokenspool.tasks.models.registry import Registry, WorkerRecord
from tokenspool.tasks.models.status import Download, Status
from tokenspool.tasks.models.supervision import Demand, Supervision
from tokenspool.workers.choice import engine_of_open_jobs
from tokenspool.workers.engine.memory.budget import in_units

log = logging.getLogger(__name__)

MAX_FAILED_STARTS = 4
# After a failure, jobs fail at once for a while, which doubles. The next job has it tried again.
FIRST_RETRY_PAUSE, MAX_RETRY_PAUSE = 5.0, 300.0
# Jobs that wait this long beside a worker are a backlog. It is also a new worker's time to claim.
BACKLOG_SECONDS = 1.0
LOG_DOWNLOAD_EVERY = 5.0
MAX_MEASURING_SECONDS = 120


class Host(NamedTuple):
    """What the models of one supervisor share."""

    store: Supervision
    registry: Registry
    servers: dict[bool, ForkServer]  # by whether they have torch


@dataclass(eq=False, kw_only=True)
class WorkerReplica(Replica):
    plan: ModelPlan
    need: Need | None = None
    workers: Workers | None = None
    serving_since: float = math.inf
    is_asked_for: bool = False  # It is to be loaded if memory is free.
    is_retired: bool = False  # It is of an earlier revision, and goes once it has stopped.
    is_cramped: bool = False  # At its last start, it left room for other models.
    failed_starts: int = 0
    not_before: float = 0.0
    failure: str | None = None


@dataclass(eq=False)
class ManagedModel:
    host: Host
    plans: Sequence[ModelPlan]  # one for each table of the config that has its name
    options: str | None = None  # its stored options, if an admin added it
    folders: Sequence[Path] | None = None  # the folders that it may read, or None for all
    order: int = 0  # the number of the last order that it has acted on
    replicas: list[WorkerReplica] = field(default_factory=list)
    prepared: Prepared | None = None
    is_measured: bool = False
    is_leaving: bool = False
    must_load: bool = False  # It is loaded even with no job: on an order, or to publish it.
    needs_whole: bool = False  # It leaves no room for other models.
    _task: Forked | None = None
    _task_began: float = 0.0
    _failure: str | None = None  # why its preparation failed
    _failures: int = 0
    _retry_at: float = 0.0
    _demand: Demand = field(default_factory=Demand)
    _used_at: float = 0.0
    _waiting_since: float = math.inf
    _done_order: int = 0
    _log_download_at: float = 0.0

    @property
    def name(self) -> str:
        return self.plans[0].settings.served_name

    @property
    def names(self) -> list[str]:
        """Return its own name and its adapters'."""
        return list(dict.fromkeys(n for plan in self.plans for n in plan.settings.served_names))

    @property
    def needs_torch(self) -> bool:
        plans = self.prepared.plans if self.prepared else self.plans
        return not all(plan.settings.is_outside for plan in plans)

    def uses(self, with_torch: bool) -> bool:
        """Tell whether it has a use for that kind of fork server."""
        kinds = {not each.plan.settings.is_outside for each in self.replicas}
        return with_torch in kinds or with_torch == self.needs_torch

    @property
    def failure(self) -> str | None:
        """Say why none of its replicas can be loaded."""
        reasons = [each.failure for each in self.replicas]
        return self._failure or (reasons[0] if reasons and all(reasons) else None)

    @property
    def any_failure(self) -> str | None:
        return self._failure or next((r.failure for r in self.replicas if r.failure), None)

    @property
    def is_working(self) -> bool:
        """Tell whether a fork prepares or measures it, and is not just waiting for a download."""
        return bool(self._task and not self._download)

    @property
    def is_measuring(self) -> bool:
        return bool(self._task and self.prepared)

    @property
    def holds_memory(self) -> bool:
        return any(each.state != "stopped" for each in self.replicas)

    @property
    def has_stopped(self) -> bool:
        return not self._task and not self.holds_memory

    @property
    def is_settled(self) -> bool:
        """Tell whether it has been loaded as far as it is going to be."""
        coming = any(each.state == "starting" or each.is_asked_for for each in self.replicas)
        return bool(self.failure or (self.prepared and not self.must_load and not coming))

    def is_prepared(self, must_measure: bool) -> bool:
        return bool(self.prepared) and (self.is_measured or not must_measure)

    def begin_work(self, must_measure: bool) -> None:
        """Have a fork do the next thing that must come before a load."""
        if self._task or self._failure or self.is_leaving or self.is_prepared(must_measure):
            return
        server, self._task_began = self.host.servers[self.needs_torch], time.monotonic()
        if self.prepared:
            self._task = server.fork(measure, self.prepared.plans)
        else:
            kept = engine_of_open_jobs(self.host.registry, self.name)
            self._task = server.fork(prepare, self.plans, kept, self.folders)

    def look(self, demand: Demand, records: Sequence[WorkerRecord], now: float) -> None:
        """Act on what has happened, and set each replica's want."""
        if demand.is_busy or demand.last_use != self._demand.last_use:
            self._used_at = now
        if any(_is_elsewhere(each, self.name) for each in records):
            demand = demand._replace(is_elsewhere=True)
        self._demand = demand
        self._waiting_since = min(self._waiting_since, now) if demand.waiting else math.inf
        if demand.order > self.order:
            self.order = demand.order
            self._obey(demand.verb, now)
        if demand.waiting and now >= self._retry_at:
            self._forget_failures()
        self._finish_work(now)
        if self.prepared and not demand.stamp and not self.failure:
            self.must_load = True  # Redis has lost the published model.
        for replica in list(self.replicas):
            self._watch(replica, records, now)
        self._widen()
        if self.failure and demand.waiting:
            self.host.store.fail_jobs(self.names, self.failure)
        if now >= self._unloads_at():
            log.info("Unloading %s, which has had no job for its keep-alive", self.name)
            self.host.store.forget_keep_alive(self.names)
            self.unload()
        active = [each for each in self.replicas if each.state in ("starting", "serving")]
        for replica in self.replicas:
            want = self._want(replica, bool(active), now)
            if want and not replica.want and not self._has_its_files(replica, now):
                want = None
            replica.wanted_since = replica.wanted_since if want == replica.want else now
            replica.want, replica.has_twin = want, len(active) > 1 or demand.is_elsewhere
            replica.idle_since = None if demand.is_busy else self._used_at
            if not want and replica.state == "stopped":
                replica.swap_began = None

    def start(self, replica: WorkerReplica, threads: int, now: float) -> None:
        given = replica.plan.settings
        settings = replace(given, memory_fraction=replica.share, threads=given.threads or threads)
        server = self.host.servers[not settings.is_outside]
        replica.is_cramped = not replica.plan.fraction and replica.share < replica.limit - 1e-9
        try:
            replica.workers = Workers(settings, server, self.host.registry)
            replica.state, replica.serving_since = "starting", math.inf
        except StartError as error:
            replica.state = "stopped"
            self._note_failed_start(replica, error, now)

    def stop(self, replica: WorkerReplica) -> None:
        """Begin to stop a replica, or go on with that. It is `stopped` once its memory is free."""
        if replica.workers:
            replica.state = "stopping"
            if replica.workers.stop():
                replica.state, replica.workers, replica.swap_began = "stopped", None, None
        if replica.is_retired and not replica.workers:
            self.replicas.remove(replica)

    def unload(self) -> None:
        self.must_load = False
        for replica in list(self.replicas):
            replica.is_asked_for = False
            self.stop(replica)

    def leave(self) -> None:
        """Stop all its processes. Call it until `has_stopped`."""
        self.is_leaving = True
        self.unload()
        if self._task:
            self._task.send_signal(signal.SIGKILL)
            self._task = self._task if self._task.poll() is None else None

    def status(self, may_load: bool) -> Status:
        if not any(each.state == "stopping" for each in self.replicas):
            self._done_order = self.order
        live = [r.report for each in self.replicas if each.workers for r in each.workers.live]
        on_gpus = sum(each.get("gpu_bytes", 0) for each in live)
        unloads_at = self._unloads_at() - time.monotonic() + time.time()
        status = Status(
            "unloaded",
            size_bytes=self.prepared.size_bytes if self.prepared else 0,
            memory_bytes=sum(each.get("gpu_bytes") or each["memory_bytes"] for each in live),
            gpu_bytes=on_gpus,
            unloads_at=round(unloads_at, 1) if unloads_at < math.inf else None,
            is_configured=self.options is None,
            is_placed=any(each.state in ("starting", "serving") for each in self.replicas),
            order=self._done_order,
            options=self._options_for_others(),
        )
        if self.failure:
            return replace(status, state="failed", reason=self.failure)
        if download := self._download:
            done, total = download
            return replace(status, state="downloading", downloaded_bytes=done, size_bytes=total)
        status = replace(status, downloaded_bytes=status.size_bytes)
        if live and not self.must_load:
            return replace(status, state="loaded")
        is_due = self._demand.waiting or not self._demand.stamp or self.must_load
        if status.is_placed or is_due or (self.options is None and not self.is_settled):
            is_wanted = any(each.want for each in self.replicas)
            is_held_up = may_load and is_wanted and not status.is_placed and not self._task
            reason = "another model has its turn on the device"
            return replace(status, state="loading", reason=reason if is_held_up else None)
        return status

    @property
    def _download(self) -> Download | None:
        news = self._task and self._task.news
        return news if isinstance(news, Download) and news.done < news.total else None

    def _options_for_others(self) -> dict[str, object]:
        own = self.plans[0].settings
        revision = self.prepared.plans[0].settings.revision if self.prepared else own.revision
        path = os.path.abspath(os.path.expanduser(own.model))
        model = path if os.path.exists(path) else own.model
        options = vars(own) | {"model": model, "name": self.name, "revision": revision}
        return {name: options[name] for name in OF_THE_MODEL if options[name]}

    def _obey(self, verb: str, now: float) -> None:
        if verb == "unload":
            log.info("Unloading %s, as an admin has asked", self.name)
            self.unload()
        elif verb == "remove":
            # An added model leaves once its entry is off the list.
            self.is_leaving |= self.options is None
        else:
            self._forget_failures()
            self.must_load, self._used_at = True, now
            if verb == "add" and not self._task:
                self.prepared = None
            for replica in self.replicas:
                replica.is_asked_for = replica.state == "stopped"

    def _finish_work(self, now: float) -> None:
        if (download := self._download) and now > self._log_download_at:
            self._log_download_at = now + LOG_DOWNLOAD_EVERY
            log.info("Downloading %s: %s of %s", self.name, *map(in_units, download))
        if self._task and self.is_measuring and now > self._task_began + MAX_MEASURING_SECONDS:
            self._task.send_signal(signal.SIGKILL)  # It then counts as of unknown size.
        if not (task := self._task) or (code := task.poll()) is None:
            return
        self._task = None
        if self.prepared:
            self.is_measured = True
            current = [each for each in self.replicas if not each.is_retired]
            for replica, need in zip(current, () if code else task.news, strict=False):
                replica.need = need
        elif not code:
            self._adopt(task.news)
        elif task.refusal or (failures := self._failures + 1) >= MAX_FAILED_STARTS:
            self._failure = task.refusal or f"the process that prepares it {describe_ending(code)}"
            self._give_up(now)
            self.unload()
        else:
            self._failures = failures

    def _adopt(self, prepared: Prepared) -> None:
        self.prepared = prepared
        self.must_load |= prepared.stamp != self._demand.stamp
        current = [each.plan for each in self.replicas if not each.is_retired]
        if current == prepared.plans and prepared.stamp == self._demand.stamp:
            return
        for replica in list(self.replicas):
            replica.is_retired = True
            self.stop(replica)
        self.is_measured, is_asked_for = False, self.options is None or self.must_load
        self.replicas += [
            WorkerReplica(
                self.name,
                frozenset(devices_of(plan.settings)),
                plan=plan,
                is_asked_for=is_asked_for,
            )
            for plan in prepared.plans
        ]

    def _watch(self, replica: WorkerReplica, records: Sequence[WorkerRecord], now: float) -> None:
        if not (workers := replica.workers):
            return
        if replica.state == "stopping":
            self.stop(replica)
            return
        try:
            workers.keep_running(records)
        except StartError as error:
            self.stop(replica)
            self._note_failed_start(replica, error, now)
            return
        if not workers.are_serving:
            return
        if self.prepared and (replica.state == "starting" or not self._demand.stamp):
            self.host.store.note_published(self.names, self.prepared.stamp)
            self._demand = self._demand._replace(stamp=self.prepared.stamp)
        if replica.state == "starting":
            replica.state, replica.serving_since = "serving", now
            if not replica.plan.fraction:
                replica.share = min(replica.share, share_held(workers.live[0].report))
            self._used_at, self._waiting_since, self._failures = now, math.inf, 0
        replica.failed_starts = 0
        self.must_load &= not self.prepared
        has_claimed = any(each.running for each in workers.live) or not self._demand.waiting
        if (
            replica.swap_began is not None
            and (has_claimed or now > replica.serving_since + BACKLOG_SECONDS)
            and not self.host.store.is_catching_up([each.id for each in workers.live])
        ):
            replica.end_swap(now)

    def _has_its_files(self, replica: WorkerReplica, now: float) -> bool:
        """Else its worker would take another model's memory, and download them for any key."""
        files = self.prepared.downloads if self.prepared else []
        if gone := next((each for each in files if not os.path.exists(each)), None):
            cure = "`tokenspool models add` or a restart downloads it again"
            self._note_failed_start(replica, StartError(f"{gone} has gone; {cure}"), now)
        return not gone

    def _widen(self) -> None:
        """Load it again with all the memory, if its share cannot hold a job that was accepted."""
        cramped = [each for each in self.replicas if each.is_cramped]
        if self._demand.is_outgrown and cramped and not self.needs_whole:
            log.info("Loading %s again with more memory, for a job that needs it", self.name)
            self.needs_whole = self.must_load = True
            for replica in cramped:
                self.stop(replica)
        elif not (self._demand.is_outgrown or self._demand.is_busy or self.must_load):
            self.needs_whole = False

    def _note_failed_start(self, replica: WorkerReplica, error: StartError, now: float) -> None:
        if isinstance(error, OtherEngineError):
            log.info("%s", error)
            chosen = vars(error.choice.settings)
            self._change({k: chosen[k] for k in ("engine", "model", "revision", "name", "adapter")})
            return
        if self.prepared and self.prepared.has_fallback:
            log.warning("Chose the built-in engine after all: %s", error)
            self._change({"engine": "builtin"})
            return
        # What has loaded before may be failing for a passing reason, and has jobs to lose.
        is_new = not self.prepared or self.prepared.stamp != self._demand.stamp
        replica.failed_starts += 1
        is_final = isinstance(error, LoadTimeoutError) or (
            is_new and not isinstance(error, CrashError)
        )
        if is_final or replica.failed_starts >= MAX_FAILED_STARTS:
            replica.failure, replica.is_asked_for = str(error), False
            self._give_up(now)
        else:
            log.warning("%s; trying again", error)
            replica.not_before = now + 0.5 * (2 ** (replica.failed_starts - 1) - 1)
            replica.is_asked_for = True

    def _change(self, settings: dict[str, object]) -> None:
        self.plans = [p._replace(settings=replace(p.settings, **settings)) for p in self.plans]  # type: ignore[arg-type]
        self.prepared, self.must_load = None, True
        if self._task:  # The running fork is measuring the old plans.
            self._task.send_signal(signal.SIGKILL)
            self._task = None

    def _give_up(self, now: float) -> None:
        self._retry_at = now + min(MAX_RETRY_PAUSE, FIRST_RETRY_PAUSE * 2 ** min(self._failures, 9))
        self._failures += 1
        self.must_load &= not self.failure

    def _forget_failures(self) -> None:
        self._failure = None
        for replica in self.replicas:
            replica.failure = None

    def _want(self, replica: WorkerReplica, is_active: bool, now: float) -> Want | None:
        if replica.state != "stopped" or replica.failure or now < replica.not_before:
            return None
        if self.is_leaving or not self.prepared:
            return None
        waits = self._demand.waiting and not self._demand.is_elsewhere
        if not is_active and (waits or self.must_load):
            return Want.FIRST
        is_coming = any(each.state == "starting" for each in self.replicas)
        if now - self._waiting_since > BACKLOG_SECONDS and not is_coming:
            return Want.MORE
        return Want.SPARE if replica.is_asked_for else None

    def _unloads_at(self) -> float:
        is_loaded = any(each.state == "serving" for each in self.replicas)
        if self._demand.is_busy or self.must_load or not is_loaded:
            return math.inf
        asked = self._demand.keep_alive
        return self._used_at + (self.plans[0].keep_alive if asked is None else asked)


def _is_elsewhere(worker: WorkerRecord, name: str) -> bool:
    """Tell whether it serves the model on another machine. A joined one's supervisor is silent."""
    host = worker.report.get("host")
    return worker.is_live and worker.report.get("model") == name and host != socket.gethostname()
