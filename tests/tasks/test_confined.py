import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks.rig import ROOT, is_alive, wait_for
from tokenspool.tasks import confined

PARENT = "__import__('os').getppid()"


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return lambda code: confined.call("tests.tasks.confined_program", code)


def test_python_starts_once_and_a_call_leaves_nothing_for_the_next(run):
    child = run(PARENT)
    assert run("kept.append('secret') or kept") == ["secret"]
    assert run("kept") == []
    assert run(PARENT) == child != os.getpid()


def test_long_arguments_results_and_warnings_pass_through(run):
    text = "é\n" * 200_000
    assert run(f"__import__('sys').stderr.write({text!r}) and {text!r}") == text


def test_bytes_arrive_as_they_are(run):
    assert run(b"# coding: latin-1\n'\xff'") == "\xff"


def test_calls_at_once_each_get_their_own_answer(run):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, map(str, range(30)))) == list(range(30))


@pytest.mark.parametrize(
    "code",
    [
        "any(False for _ in iter(int, 1))",
        "len(bytearray(3 * 2**30))",
        "(lambda f: f(f))(lambda f: f(f))",
        "__import__('os').abort()",
    ],
    ids=["time", "memory", "stack", "crash"],
)
def test_a_call_beyond_a_limit_fails_alone(run, code):
    with pytest.raises(confined.OverLimitError):
        run(code)
    assert run("1 + 1") == 2


def test_a_fault_of_the_function_or_of_its_start_is_named(run):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run("1 / 0")
    with pytest.raises(RuntimeError, match="No module named absent"):
        confined.call("absent", "x" * 200_000)


def test_a_child_that_died_while_idle_is_replaced(run):
    child = psutil.Process(run(PARENT))
    child.kill()
    wait_for(lambda: not is_alive(child))
    assert run(PARENT) != child.pid


def test_a_caller_that_is_interrupted_takes_the_running_fork_with_it(run, tmp_path):
    def interrupt(*_):
        raise InterruptedError

    file, before = tmp_path / "pid", signal.signal(signal.SIGUSR1, interrupt)
    steps = (
        f"open({str(file)!r}, 'wb', 0).write(b'%d' % os.getpid())",
        f"os.kill({os.getpid()}, {int(signal.SIGUSR1)})",
        "__import__('time').sleep(600)",
    )
    try:
        with pytest.raises(InterruptedError):
            run(f"(lambda os: [{', '.join(steps)}])(__import__('os'))")
    finally:
        signal.signal(signal.SIGUSR1, before)
    pid = int(file.read_text())
    wait_for(lambda: not psutil.pid_exists(pid) or not is_alive(psutil.Process(pid)))
