"""Loading and unloading the models of one machine, by what waits for them."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence

from tokenspool.commands.server.up.child import Child
from tokenspool.commands.server.up.config import ModelList
from tokenspool.commands.server.up.fork_server import Forked, ForkServer
from tokenspool.commands.server.up.memory import Claim, divide_memory, must_measure
from tokenspool.commands.server.up.model import Host, ManagedModel, WorkerReplica
from tokenspool.commands.server.up.turns import Want, next_moves
from tokenspool.errors import StartError
from tokenspool.tasks.errors import RedisAwayError, RedisFullError
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.models.status import Status
from tokenspool.tasks.models.supervision import Supervision
from tokenspool.tasks.redis.client import RedisClient
from tokenspool.workers.hardware import count_cores

log = logging.getLogger(__name__)

# The pauses between looks: while a load waits for a process to end, while a job could cause a load,
# and otherwise.
SHORT_PAUSE, USUAL_PAUSE, LONG_PAUSE = 0.01, 0.05, 0.1
MAX_PREPARING = 4


class ModelSupervisor:
    """Runs the models of a command line, and those that are added, until it is closed.

    It acts only within calls of its methods. Make them from the main thread, since a child dies
    with the thread that started it.
    """

    def __init__(
        self,
        model_list: ModelList,
        redis: RedisClient,
        servers: dict[bool, ForkServer],
        store: Supervision | None = None,
    ):
        self._list = model_list
        self._host = Host(store or Supervision(redis), Registry(redis), servers)
        self._configured = [ManagedModel(self._host, each) for each in model_list.by_name()]
        self._models = {model.name: model for model in self._configured}
        self._refused: dict[str, Status] = {}
        self._logged_failures: dict[str, str | None] = {}
        self._has_looked = self._may_load = self.is_ready = False

    def close(self) -> None:
        """Stop every process. The workers hand their jobs back, so do it while Redis still runs."""
        for model in self._models.values():
            model.leave()
        while not all(model.has_stopped for model in self._models.values()):
            time.sleep(SHORT_PAUSE)
            for model in self._models.values():
                model.leave()
        with contextlib.suppress(RedisAwayError):
            self._host.store.leave()

    @property
    def workers(self) -> list[Child[Forked]]:
        running = (replica.workers for replica, _ in self._replicas())
        return [child for each in running if each for child in each.children]

    @property
    def served_names(self) -> list[str]:
        models = self._configured or self._models.values()
        return [name for model in models if not model.failure for name in model.names]

    @property
    def pause(self) -> float:
        """Say how soon `keep_running` should be called again."""
        states = {replica.state for replica, _ in self._replicas()}
        if "stopping" in states:
            return SHORT_PAUSE
        return LONG_PAUSE if self.is_ready and states == {"serving"} else USUAL_PAUSE

    def keep_running(self) -> None:
        """Do what is due, without waiting. Raise StartError if no model of its own can start."""
        # Without Redis no worker could start, and those that run keep their jobs.
        with contextlib.suppress(RedisAwayError, RedisFullError):
            self._look()

    def _look(self) -> None:
        names = [name for model in self._models.values() for name in model.names]
        seen = self._host.store.look([*names, *self._refused])
        for name, status in self._refused.items():
            if seen.demands[name].waiting:
                self._host.store.fail_jobs([name], str(status.reason))
        records, now = self._host.registry.workers(), time.monotonic()
        for name, model in list(self._models.items()):
            demand = seen.demand_for(model.names)
            if not self._has_looked:
                model.order = demand.order  # Those of an earlier run are void.
            if model.is_leaving or model.options not in (None, seen.added.get(name)):
                model.leave()
                if model.has_stopped:
                    del self._models[name]
                    self._configured = [each for each in self._configured if each is not model]
            else:
                model.look(demand, records, now)
        self._take_added(seen.added, seen.orders)
        self._has_looked = True
        self._prepare_and_load(now)
        self._check_start()
        self._report()

    def _take_added(self, added: dict[str, str], orders: dict[str, int]) -> None:
        taken = {name for model in self._models.values() for name in model.names}
        self._refused = {}
        for name in [name for name in added if name not in taken]:
            try:
                plan, folders = self._list.plan_for(added[name])
                if twice := taken & set(plan.settings.served_names):
                    raise StartError(f"another model is named {min(twice)}")
            except (StartError, ValueError) as error:
                self._refused[name] = Status("failed", str(error), order=orders.get(name, 0))
                continue
            order = 0 if self._has_looked else orders.get(name, 0)
            self._models[name] = ManagedModel(self._host, [plan], added[name], folders, order)
            taken |= set(plan.settings.served_names)

    def _prepare_and_load(self, now: float) -> None:
        # The added models wait for the start, so that a long list does not slow it.
        models = list(self._models.values()) if self.is_ready else self._configured
        measures = must_measure([r.plan.settings for r, _ in self._replicas() if not r.is_retired])
        for model in models:
            if sum(each.is_working for each in models) < MAX_PREPARING:
                model.begin_work(measures)
        prepared = [model for model in models if model.is_prepared(measures)]
        # Until a loaded model's size is known, a newcomer would be given its memory too.
        self._may_load = not any(model.is_measuring and model.holds_memory for model in models)
        may_begin = self.is_ready or all(model in prepared or model.failure for model in models)
        if self._may_load and may_begin:
            self._load(prepared, now)
        for has_torch, server in self._host.servers.items():
            if not any(model.uses(has_torch) for model in self._models.values()):
                server.close()

    def _load(self, prepared: Sequence[ManagedModel], now: float) -> None:
        owners = dict(self._replicas())
        ready = [r for model in prepared for r in model.replicas if not r.is_retired]
        if any(each.want for each in ready):
            claims = [Claim(each.plan.settings, each.need, each.plan.fraction) for each in ready]
            whole = self._list.memory_fraction
            shares = dict(zip(ready, divide_memory(claims, whole), strict=True))
            for each, share in shares.items():
                if each.state == "stopped":
                    each.limit = 1.0 if each.plan.fraction else whole
                    takes_all = owners[each].needs_whole and not each.plan.fraction
                    each.share = whole if takes_all else share
            starting = []
            present = [each for each in owners if each in ready or each.state != "stopped"]
            for replica, victims in next_moves(present, now):
                replica.begin_swap(victims, now)
                for victim in (each for each in victims if each.state != "stopping"):
                    log.info("Unloading %s to make room for %s", victim.model, replica.model)
                    owners[victim].stop(victim)
                    # One that held more than its share comes back with that, if both then fit.
                    share = shares.get(victim, victim.share)
                    fits = share + replica.share <= replica.limit + 1e-9
                    victim.is_asked_for = share < victim.share and fits
                if not victims:
                    replica.state = "starting"
                    starting.append(replica)
            threads = self._threads()
            for replica in starting:
                owners[replica].start(replica, threads, now)
        for each in ready:
            # Only one replica goes first. The others get their one try at free memory after it.
            is_behind = each.want == Want.FIRST and each.state == "stopped"
            each.is_asked_for &= is_behind or not each.want

    def _threads(self) -> int:
        """Divide the cores among the replicas that are busy or starting."""
        coming = {replica.model for replica, _ in self._replicas() if replica.state == "starting"}
        computing = sum(
            replica.state == "starting"
            or (replica.is_asked_for and replica.model in coming)
            or (replica.state == "serving" and not replica.idle_since)
            for replica, _ in self._replicas()
            if replica.devices
        )
        return max(1, count_cores() // max(1, computing))

    def _check_start(self) -> None:
        if not self.is_ready and all(model.is_settled for model in self._configured):
            failures = [model.any_failure for model in self._configured]
            if failures and all(failures):
                raise StartError("; ".join(dict.fromkeys(map(str, failures))))
            self.is_ready = True

    def _report(self) -> None:
        statuses = dict(self._refused)
        for model in self._models.values():
            status = model.status(self._may_load)
            statuses |= {name: status.of_adapter(model.name) for name in model.names}
            statuses[model.name] = status
            if self.is_ready and model.any_failure != self._logged_failures.get(model.name):
                if reason := model.any_failure:
                    log.error("%s cannot be loaded: %s", model.name, reason)
                self._logged_failures[model.name] = reason
        self._host.store.report(statuses)

    def _replicas(self) -> Iterator[tuple[WorkerReplica, ManagedModel]]:
        return ((each, model) for model in self._models.values() for each in model.replicas)
