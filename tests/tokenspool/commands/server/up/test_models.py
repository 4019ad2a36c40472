"""A supervisor on a real store. The test stands in for the processes that it forks."""

import itertools
import signal
import socket
from types import SimpleNamespace

import pytest

from benchmarks.rig import wait_for
from tests.store_bench import Bench, model_of
from tokenspool.commands.server.up.config import ModelList
from tokenspool.commands.server.up.devices import ModelPlan
from tokenspool.commands.server.up.memory import CPU, Need
from tokenspool.commands.server.up.models import ModelSupervisor
from tokenspool.commands.server.up.preparation import Prepared, measure, prepare
from tokenspool.commands.server.up.workers import Workers
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.models.model import Offer
from tokenspool.tasks.models.on_demand import OnDemand
from tokenspool.tasks.models.registry import WorkerRecord
from tokenspool.tasks.models.supervision import Supervision
from tokenspool.tasks.start import connect
from tokenspool.workers.choice import Choice


class Fork:
    refusal = None

    def __init__(self, pid, settings=None, news=None):
        self.pid, self.settings, self.news = pid, settings, news
        self.code = None if settings else 0

    def poll(self):
        return self.code

    def send_signal(self, number):
        self.code = -number if self.code is None else self.code

    def record(self, is_live=True):
        report = {"host": socket.gethostname(), "pid": self.pid, "memory_bytes": 1}
        return WorkerRecord(str(self.pid), "", report, 0, 0, is_live)


class Machine:
    """Each model needs a fifth of the memory, and its workers serve at once."""

    def __init__(self, redis, folder, copies=1, **options):
        self.workers, self.measurings, self.downloads = [], [], []
        self._copies = copies
        self.are_serving, self._pids = True, itertools.count(1)
        plan = ModelPlan(WorkerSettings(model="model", device="cpu", **options), "cpu")
        self.supervisor = ModelSupervisor(ModelList([plan], plan, folder), redis, {True: self})
        self.supervisor._host.servers[False] = SimpleNamespace(fork=self.fork, close=self.close)
        self.supervisor._host.registry.workers = lambda: [
            each.record() for each in self.workers if each.code is None and self.are_serving
        ]

    def fork(self, function, first, *_):
        pid = next(self._pids)
        if function is prepare:
            return Fork(
                pid, news=Prepared(list(first) * self._copies, 1, "stamp", False, self.downloads)
            )
        if function is measure:
            self.measurings.append(Fork(pid, news=[Need(20, {CPU: 100})]))
            return self.measurings[-1]
        self.workers.append(Fork(pid, first))
        return self.workers[-1]

    def close(self):
        pass

    def run(self, looks=10):
        for _ in range(looks):
            self.supervisor.keep_running()

    def shares(self):
        own = (each.settings for each in self.workers if each.settings.model == "model")
        return [round(each.memory_fraction, 2) for each in own]


@pytest.fixture
def bench(deployment):
    return Bench(connect(deployment.redis().url, lease=600))


@pytest.fixture
def machine(bench, tmp_path):
    return Machine(bench.redis, tmp_path)


def add(bench, name, **options):
    Bench(bench.redis, model_of(name))
    OnDemand(bench.redis).add({"model": name, **options}, by_operator=True)


def unload(bench, machine):
    bench.redis.run("models/order", "model", "unload")
    machine.run()


def test_a_job_that_outgrows_a_model_s_share_gets_all_the_memory_once(bench, machine, monkeypatch):
    monkeypatch.setattr("tokenspool.commands.server.up.turns.MIN_PAUSE", 0)
    monkeypatch.setattr("tokenspool.commands.server.up.turns.PAUSE_PER_SWAP", 0)
    add(bench, "other")
    machine.run(30)
    bench.submit(spec=JobSpec([1], 500))
    machine.run()
    assert machine.shares() == [0.9, 0.45]
    bench.redis.call("DEL", f"tokenspool:offers:{bench.model.queue}")
    bench.registry.publish(bench.model, Offer(100))
    machine.run(30)
    assert machine.shares() == [0.9, 0.45, 0.9]


def test_a_job_starts_no_worker_that_would_download_files_that_have_gone(bench, machine, tmp_path):
    machine.downloads.append(file := tmp_path / "model.safetensors")
    file.touch()
    machine.run()
    unload(bench, machine)
    file.unlink()
    job_id = bench.submit()
    for replica, _ in machine.supervisor._replicas():
        replica.failed_starts = 3
    machine.run()
    assert (len(machine.workers), "has gone" in bench.store.get(job_id).error["message"]) == (
        1,
        True,
    )


def test_the_jobs_of_a_listed_model_that_is_refused_here_fail(bench, machine):
    add(bench, "other", kernel_dir="/elsewhere")
    job_id = Bench(bench.redis, model_of("other")).submit()
    machine.run()
    assert "for the server's operator" in bench.store.get(job_id).error["message"]


def test_a_model_may_change_its_engine_while_it_is_being_measured(bench, machine):
    machine.run()
    unload(bench, machine)
    machine.are_serving = False
    bench.submit()
    machine.run()
    add(bench, "other")
    while not machine.measurings:
        machine.run(1)
    measuring, worker = machine.measurings[0], machine.workers[-1]
    measuring.code, worker.code, worker.news = None, 0, Choice(worker.settings, "it must")
    machine.run(1)
    measuring.code = 0
    machine.run()
    assert machine.workers[-1] is not worker


def test_a_dead_worker_s_record_does_not_hide_a_new_worker_of_the_same_pid(bench, machine):
    workers = Workers(WorkerSettings(), machine, bench.registry)
    workers.keep_running([machine.workers[0].record(), machine.workers[0].record(is_live=False)])
    assert workers.are_serving


def test_a_restarted_supervisor_is_not_healthy_before_it_has_loaded_its_model(bench, machine):
    store = Supervision(bench.redis)
    store.note_published(["model"], "stamp")
    machine.run(1)
    assert (OnDemand(bench.redis).status("model").state, store.idle_models_here()) == (
        "loading",
        [],
    )


def test_a_model_starts_on_each_of_its_devices_with_no_job_waiting(bench, tmp_path):
    machine = Machine(bench.redis, tmp_path, copies=3)
    machine.run()
    assert machine.shares() == [0.3] * 3


def test_an_added_model_that_is_measured_first_leaves_the_loaded_one_running(
    bench, machine, monkeypatch
):
    monkeypatch.setattr("tokenspool.commands.server.up.turns.MIN_PAUSE", 0)
    monkeypatch.setattr("tokenspool.commands.server.up.model.share_held", lambda _: 0.25)
    machine.run()
    add(bench, "other")
    while not machine.measurings:
        machine.run(1)
    machine.measurings[0].code = None
    machine.run()
    assert OnDemand(bench.redis).status("other").reason is None
    machine.measurings[0].code = 0
    machine.run()
    running = [(each.settings.model, each.code) for each in machine.workers]
    assert running == [("model", None), ("other", None)]


@pytest.mark.parametrize(
    ("options", "shares"), [({}, [0.9, 0.45]), ({"memory_fraction": 1}, [0.9])]
)
def test_a_model_that_held_all_the_memory_comes_back_if_it_fits_beside_an_added_one(
    bench, machine, monkeypatch, options, shares
):
    monkeypatch.setattr("tokenspool.commands.server.up.turns.MIN_PAUSE", 0)
    monkeypatch.setattr("tokenspool.commands.server.up.turns.PAUSE_PER_SWAP", 0)
    machine.run()
    add(bench, "other", **options)
    machine.run(30)
    assert machine.shares() == shares
    assert [each.code for each in machine.workers] == [-signal.SIGTERM] + [None] * len(shares)


def test_a_load_that_hangs_is_ended_and_its_jobs_fail_with_the_cause(bench, tmp_path):
    machine = Machine(bench.redis, tmp_path, load_timeout=0.2)
    machine.run()
    unload(bench, machine)
    machine.are_serving, job_id = False, bench.submit()
    wait_for(lambda: machine.run() or bench.store.get(job_id).error)
    assert "(--load-timeout)" in bench.store.get(job_id).error["message"]
    assert [each.code for each in machine.workers] == [-signal.SIGTERM] * 2


def test_a_measuring_that_hangs_is_ended(bench, machine, monkeypatch):
    machine.run()
    add(bench, "other")
    while not machine.measurings:
        machine.run(1)
    machine.measurings[0].code = None
    monkeypatch.setattr("tokenspool.commands.server.up.model.MAX_MEASURING_SECONDS", 0)
    machine.run()
    assert machine.measurings[0].code == -signal.SIGKILL


def test_a_model_that_another_machine_serves_is_not_loaded_for_a_job(bench, machine):
    machine.run()
    unload(bench, machine)
    remote = WorkerRecord("remote", "", {"host": "second", "model": "model"}, 0, 0, True)
    machine.supervisor._host.registry.workers = lambda: [remote]
    bench.submit()
    machine.run(2)
    assert len(machine.workers) == 1
