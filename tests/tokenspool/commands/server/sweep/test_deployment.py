import logging
import signal

import psutil
import pytest

from benchmarks.rig import wait_for
from tokenspool.commands.server import up
from tokenspool.commands.server.sweep.deployment import TrialError, deploy
from tokenspool.commands.server.up.devices import ModelPlan
from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings


@pytest.mark.slow
def test_a_failed_start_gives_the_workers_reason_and_leaves_no_process(tmp_path, capfd):
    before = psutil.Process().children()
    plan = ModelPlan(WorkerSettings(model=str(tmp_path / "absent")), "cpu")
    with pytest.raises(StartError, match="absent"), deploy(plan):
        pass
    assert (psutil.Process().children(), capfd.readouterr().err) == (before, "")
    assert logging.getLogger(up.__name__).isEnabledFor(logging.WARNING)


@pytest.mark.slow
def test_a_worker_that_dies_under_load_ends_the_trial(tiny_model):
    with deploy(ModelPlan(WorkerSettings(model=str(tiny_model), threads=1), "cpu")) as deployment:
        deployment.check()
        [worker] = deployment._supervisor.models.workers
        worker.process.send_signal(signal.SIGKILL)
        wait_for(lambda: worker.has_ended)
        with pytest.raises(TrialError, match="on cpu was killed by signal 9 under load"):
            deployment.check()
