import logging

import psutil
import pytest

from tokenspool.commands.server import up
from tokenspool.commands.server.sweep.deployment import TrialError, deploy
from tokenspool.errors import ChildStartError
from tokenspool.tasks.config.settings import WorkerSettings


def test_a_failed_start_gives_the_workers_reason_and_leaves_no_process(tmp_path, capfd):
    before = psutil.Process().children()
    workers = [WorkerSettings(model=str(tmp_path / "absent"), device="cpu")]
    with pytest.raises(ChildStartError, match="absent"), deploy(workers):
        pass
    assert (psutil.Process().children(), capfd.readouterr().err) == (before, "")
    assert logging.getLogger(up.__name__).isEnabledFor(logging.WARNING)


@pytest.mark.slow
def test_a_worker_that_dies_under_load_ends_the_trial(tiny_model):
    with deploy([WorkerSettings(model=str(tiny_model), device="cpu", threads=1)]) as deployment:
        deployment.check()
        [worker] = deployment._supervisor.workers
        worker.process.kill()
        worker.process.wait()
        with pytest.raises(TrialError, match="on cpu was killed by signal 9 under load"):
            deployment.check()
