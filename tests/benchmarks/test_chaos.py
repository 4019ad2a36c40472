import copy
import re
import shutil
import subprocess
import sys

import pytest

from benchmarks.chaos.checker import Record, Visit, check, check_visits
from benchmarks.rig import ROOT

pytestmark = pytest.mark.usefixtures("redis_program")


def chaos(*options, cwd=ROOT):
    command = [sys.executable, "-m", "benchmarks.chaos", *options]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    print(done.stdout, done.stderr)
    return done.returncode, done.stdout.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_fault_once_loses_nothing():
    assert chaos("--jobs", "120", "--faults", "15") == (
        0,
        "0 lost, 0 stuck, 0 duplicated, 0 altered",
    )


@pytest.mark.slow
def test_the_checker_catches_a_store_that_drops_text_at_a_takeover(tmp_path):
    for package in ("benchmarks", "scripts", "tasks", "tests", "tokenspool", "web", "workers"):
        shutil.copytree(ROOT / package, tmp_path / package, symlinks=True)
    script = tmp_path / "tasks/jobs/lua/transitions.lua"
    requeue = "local function requeue(job, why)\n"
    assert requeue in script.read_text()
    script.write_text(
        script.read_text().replace(requeue, f"{requeue}redis.call('DEL', key('text', job.id))\n")
    )
    options = "--jobs 16 --faults 1 --tokens 1200 --only worker-terminated"
    status, counts = chaos(*options.split(), cwd=tmp_path)
    # A crash also ends with status 1, but prints no counts.
    assert re.fullmatch(r"0 lost, 0 stuck, 0 duplicated, [1-9]\d* altered", counts)
    assert status == 1


@pytest.mark.slow
def test_the_checker_catches_a_power_cut_on_a_redis_that_syncs_each_second():
    options = "--engine scripted --jobs 6 --faults 2 --tokens 16 --lease 2 --only power-cut"
    status, counts = chaos(*options.split(), "--patience", "15", "--redis=--appendfsync everysec")
    assert (status, bool(re.match(r"[1-9]\d* lost", counts))) == (1, True)


@pytest.mark.slow
def test_faults_of_postgresql_and_of_its_movers_lose_nothing():
    options = "--engine scripted --jobs 40 --faults 4 --tokens 40 --lease 2 --archive postgresql"
    faults = "database-killed,database-frozen,api-killed,redis-killed"
    assert chaos(*options.split(), "--archive-after", "0", "--only", faults) == (
        0,
        "0 lost, 0 stuck, 0 duplicated, 0 altered",
    )


@pytest.mark.slow
def test_a_key_that_misbehaves_holds_up_no_other():
    options = "--engine scripted --jobs 4 --faults 1 --tokens 200 --only key-misbehaves"
    assert chaos(*options.split()) == (0, "0 lost, 0 stuck, 0 duplicated, 0 altered")


def test_the_checker_notices_a_well_behaved_job_that_is_refused_or_passed():
    job = {"status": "completed", "created_at": 1, "started_at": 3}
    visits = [Visit(job, [0, 4] * 50), Visit(None, []), Visit(job, [2] * 50)]
    assert [number for _, number, _ in check_visits(visits)] == [1, 2]


def sound_record(temperature=0):
    top = [{"token_id": 5, "logprob": -1.0}, {"token_id": 6, "logprob": -1.0001}]
    events = [
        {
            "id": 1,
            "event": "token",
            "token_id": 5,
            "text": "a",
            "logprob": -1.0,
            "top_logprobs": top,
        },
        {"id": 2, "event": "end", "text": "", "status": "completed"},
    ]
    job = {"id": "job", "status": "completed", "last_event_id": 2, "text": "a", "error": None}
    readers = [copy.deepcopy(events) for _ in range(2)]
    return Record(0, {"temperature": temperature}, events, readers=readers, job=job)


def kinds(record, listed=(0,)):
    return [kind for kind, _, _ in check([record], listed).problems]


def test_the_checker_names_each_kind_of_harm():
    assert kinds(sound_record()) == []
    assert (kinds(sound_record(), ()), kinds(sound_record(), (0, 0))) == (["lost"], ["duplicated"])
    stuck, repeated, holed = sound_record(), sound_record(), sound_record()
    stuck.job["status"] = "running"
    for twice, short in zip(repeated.readers, holed.readers, strict=True):
        twice.insert(0, twice[0])
        del short[0]
    assert [kinds(each) for each in (stuck, repeated, holed)] == [
        ["stuck"],
        ["duplicated"],
        ["lost"],
    ]


@pytest.mark.parametrize(
    ("token", "readers", "temperature", "found"),
    [(6, 2, 0, []), (6, 1, 0, ["altered"]), (7, 2, 0, ["altered"]), (6, 2, 1, ["altered"])],
)
def test_another_token_passes_only_at_a_shown_near_tie_and_never_between_readers(
    token, readers, temperature, found
):
    record = sound_record(temperature)
    for events in record.readers[:readers]:
        events[0]["token_id"] = token
    assert kinds(record) == found


@pytest.mark.slow
def test_a_kill_in_the_middle_of_a_swap_loses_nothing():
    faults = "model-unloaded,loader-killed-in-swap,fork-server-killed"
    options = f"--on-demand --jobs 12 --faults 3 --tokens 200 --lease 2 --only {faults}"
    assert chaos(*options.split()) == (0, "0 lost, 0 stuck, 0 duplicated, 0 altered")
