import os
import subprocess
import sys

import pytest

from tests.workers.engine.kernels.cpu.programs import compiled


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_a_loop_runs_each_item_once(tmp_path, threads):
    said = subprocess.check_output([compiled("run_loops.c", tmp_path), str(threads)], timeout=120)
    assert list(map(int, said.split())) == [threads, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a thread move")
@pytest.mark.parametrize("count", [1, 2])
def test_a_helper_leaves_its_callers_cpu_and_keeps_its_affinity(tmp_path, count):
    cpus = sorted(os.sched_getaffinity(0))[-count:]
    program = compiled("run_placement.c", tmp_path)
    said = subprocess.check_output(["taskset", "--cpu-list", ",".join(map(str, cpus)), program])
    caller, helper, *allowed = map(int, said.split())
    assert sorted({caller, helper}) == allowed == cpus
