import pytest

from tests.tokenspool.commands.server.up.planning import plan_workers
from tokenspool.commands.server.up.devices import ModelPlan
from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings


def planned(devices, gpus, **settings):
    workers = plan_workers([ModelPlan(WorkerSettings(**settings), devices)], lambda: gpus)
    return [(each.device, each.concurrency, each.memory_fraction) for each in workers]


def test_auto_gives_each_visible_gpu_a_worker_and_else_the_cpu():
    assert planned("auto", 2, concurrency=4) == [("0", 4, 0.9), ("1", 4, 0.9)]
    assert planned("auto", 0) == [("cpu", None, 0.9)]


def test_slots_are_set_for_each_gpu():
    assert planned("0:32, cuda:1:8,2", 3, concurrency=4) == [
        ("0", 32, 0.9),
        ("1", 8, 0.9),
        ("2", 4, 0.9),
    ]


def test_workers_on_one_device_share_its_memory():
    assert planned("0,0:2,1", 2) == [("0", None, 0.45), ("0", 2, 0.45), ("1", None, 0.9)]
    assert planned("0+1:8,1", 2) == [("0+1", 8, 0.45), ("1", None, 0.45)]
    assert planned("cpu,cpu,cpu", 0) == [("cpu", None, 0.3)] * 3


@pytest.mark.parametrize(
    "devices", ["", "0,", "0:0", "0:x", "gpu", "0+0", "cpu+0", "-1", "2", "0+2"]
)
def test_devices_that_make_no_sense_are_refused(devices):
    with pytest.raises(StartError):
        planned(devices, 2)
