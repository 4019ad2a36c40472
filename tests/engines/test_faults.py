"""An outside engine, or its worker, dies, hangs, refuses and is overloaded."""

import shutil
import signal

import psutil
import pytest

from benchmarks.rig import TOKENSPOOL, wait_for
from tests.deployment import logged, take_tokens
from tests.engines.gate import error
from tests.engines.servers import LlamaServer
from tests.engines.stage import GREEDY, TOKENIZER, favouring, outcomes, save_model, without_usage
from tests.tiny_models import sentencepiece_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.real_worker, pytest.mark.timeout(1200)]

PROMPT, OTHER = [0, 300, 310], [0, 301, 311]
JOB = {"max_tokens": 60, **GREEDY, **favouring("abcdefgh")}


def held_job(stage, gate, **fields):
    """Submit a job that gets some of its tokens, and whose stream then stands still."""
    gate.hold_after(8)
    stage.http.until_tokens(job_id := stage.http.submit(PROMPT, **JOB | fields), 1)
    wait_for(lambda: gate.held)
    gate.open()
    return job_id


def only_for(prompt, answer):
    return lambda body: answer if body["prompt"][: len(prompt)] == prompt else None


def test_an_open_stream_goes_on_when_the_worker_is_killed(stage, gate):
    job_id = held_job(stage, gate)
    with stage.http.follow(job_id) as events:
        first = take_tokens(events, 1)
        stage.worker.kill()
        stage.worker.start()
        assert without_usage(first + logged(events)) == stage.events(PROMPT, **JOB)
    assert outcomes(stage.http.job(job_id)) == ["worker_lost", "completed"]


def test_an_open_stream_goes_on_when_the_engine_is_killed(stage, gate):
    whole, job_id = stage.events(PROMPT, **JOB), held_job(stage, gate)
    with stage.http.follow(job_id) as events:
        first = take_tokens(events, 1)
        stage.server.process.kill()
        try:
            gate.cut()
            wait_for(lambda: not stage.is_ready() and stage.http.job(job_id)["status"] == "queued")
            waiting = stage.http.submit(PROMPT, **JOB)
            assert stage.http.job(waiting)["waiting_reason"]["code"] == "no_worker"
        finally:
            stage.server.process.start()
            stage.server.until_up()
        assert without_usage(first + logged(events)) == whole
    assert outcomes(stage.http.job(job_id)) == ["worker_failed", "completed"]
    assert outcomes(stage.http.result(waiting)) == ["completed"]


def test_an_engine_that_hangs_loses_its_jobs_to_no_harm(stage, gate):
    with stage.replaced_worker("--step-timeout", "2"):
        stage.server.process.signal_all(signal.SIGSTOP)
        try:
            job_id = stage.http.submit(PROMPT, **JOB)
            stage.worker.says(r"Not ready.*--step-timeout")
            wait_for(lambda: not stage.is_ready() and stage.http.job(job_id)["status"] == "queued")
        finally:
            stage.server.process.signal_all(signal.SIGCONT)
        job = stage.http.result(job_id)
    assert (job["status"], set(outcomes(job)[:-1]) - {"released"}) == ("completed", set())


def test_a_long_prompt_gets_twice_the_time_after_each_timeout(stage, gate):
    with stage.replaced_worker("--step-timeout", "1"):
        gate.rule = lambda body: 0 if body["prompt"] == PROMPT else None
        job_id = stage.http.submit(PROMPT, **JOB)
        stage.worker.says("it has sent nothing for 2 s")
        gate.open()
        ends = outcomes(stage.http.result(job_id))
    assert (ends[:2], ends[-1]) == (["worker_failed"] * 2, "completed")


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        (error(429, "Too many"), "released"),
        (error(503, "Loading model"), "released"),
        (error(500, "Dead"), "worker_failed"),
        (b"", "worker_failed"),
    ],
    ids=["overloaded", "loading", "dead", "mute"],
)
def test_an_engine_that_takes_no_jobs_costs_them_nothing(stage, gate, answer, outcome):
    gate.rule = lambda body: answer
    job_id = stage.http.submit(PROMPT, **JOB)
    wait_for(lambda: outcomes(stage.http.job(job_id)) == [outcome] and not stage.is_ready())
    wait_for(lambda: f"its engine, {stage.engine}, takes no jobs" in stage.http.get("/ready").text)
    gate.open()
    assert outcomes(stage.http.result(job_id)) == [outcome, "completed"]


def test_an_engine_that_admits_fewer_jobs_than_the_worker_has_slots_runs_them_all(stage, gate):
    first = held_job(stage, gate)
    gate.rule = lambda body: error(429, "Too many")
    second = stage.http.submit(OTHER, **JOB)
    wait_for(lambda: "released" in outcomes(stage.http.job(second)))
    assert outcomes(stage.http.job(first)) == [None]
    gate.open()
    stage.http.cancel(first)
    assert stage.http.result(second)["status"] == "completed"


@pytest.mark.parametrize(
    ("status", "words"), [(400, "refused it"), (500, "failed on it, 5 times in a row")]
)
def test_a_request_that_the_engine_refuses_fails_alone_with_the_reason(stage, gate, status, words):
    mate, said = held_job(stage, gate), stage.worker.output
    gate.rule = only_for(OTHER, error(status, "Not\nthis one"))
    job = stage.http.run(OTHER, **JOB)
    assert job["error"]["message"] == f"{stage.engine} {words}: Not\\nthis one"
    assert outcomes(stage.http.cancel(mate)) == ["cancelled"]
    assert "Not ready" not in stage.worker.output.removeprefix(said)


def test_a_job_that_alone_always_gets_a_429_fails_with_that_answer(stage, gate):
    with stage.replaced_worker("--step-timeout", "2"):
        gate.rule = only_for(OTHER, error(429, "Too many"))
        message = stage.http.run(OTHER, **JOB)["error"]["message"]
    assert "12 times in a row: it is overloaded (429 Too many)" in message


def test_a_job_whose_stream_always_breaks_fails_though_probes_pass(stage, gate):
    gate.rule = only_for(OTHER, b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
    assert stage.http.run(OTHER, **JOB)["error"]["code"] == "too_many_attempts"
    assert stage.http.run(PROMPT, **JOB)["status"] == "completed"


@pytest.fixture
def mortal(stages):
    """A stage whose engine starts again within a second."""
    stage = stages("llama-server")
    stage.until_ready()
    yield stage
    stage.gate.open()
    revive(stage)
    print(stage.worker.output[-4000:])  # pytest shows it on failure


def revive(stage):
    if stage.server.process.popen.poll() is not None:
        stage.server.process.start()
        stage.server.until_up()


def supervised(stage, job_ids, meanwhile=lambda jobs: None):
    """Return the jobs at their ends. A dead engine is restarted once the worker has let them go."""

    def ended():
        is_dead = stage.server.process.popen.poll() is not None
        jobs = [stage.http.job(each) for each in job_ids]
        if is_dead and "running" not in [job["status"] for job in jobs]:
            revive(stage)
        meanwhile(jobs)
        return all(job["finished_at"] for job in jobs) and jobs

    return wait_for(ended, 300)


def test_a_job_that_kills_its_engine_behind_a_gateway_fails_and_the_others_finish(mortal):
    whole, mate = mortal.events(PROMPT, **JOB), held_job(mortal, mortal.gate)

    def kill_on_poison(body):
        if body["prompt"] == OTHER:
            mortal.server.process.kill()
            mortal.gate.cut()

    mortal.gate.rule = kill_on_poison
    job_ids = [mortal.http.submit(each, **JOB) for each in (OTHER, PROMPT, PROMPT)]
    poison, *others = supervised(mortal, [*job_ids, mate])
    assert poison["error"]["code"] == "too_many_attempts"
    assert outcomes(poison).count("worker_failed") == 4
    assert [without_usage(mortal.http.events(job["id"])) for job in others] == [whole] * 3


def test_a_job_that_kills_its_engine_after_a_token_fails_and_a_slow_prompt_completes(mortal):
    gate, tokens_at_death = mortal.gate, [0]
    gate.hold_after(0)
    slow = mortal.http.submit(PROMPT, **JOB)
    wait_for(lambda: gate.held)

    def rule(body):
        if body["prompt"] == PROMPT:  # It takes as long as the other job runs.
            return 0 if mortal.http.job(job_id)["status"] == "running" else None
        return 4 if body["prompt"][: len(OTHER)] == OTHER else None

    def kill_after_a_token(jobs):
        if jobs[0]["status"] == "running" and jobs[0]["last_event_id"] > tokens_at_death[-1]:
            mortal.server.process.kill()
            gate.cut()
            wait_for(lambda: mortal.http.job(job_id)["status"] != "running")
            tokens_at_death.append(mortal.http.job(job_id)["last_event_id"])

    gate.rule = rule
    job_id = mortal.http.submit(OTHER, **JOB)
    poison, other = supervised(mortal, [job_id, slow], kill_after_a_token)
    assert (poison["error"]["code"], len(tokens_at_death)) == ("too_many_attempts", 1 + 8)
    assert (outcomes(other)[0], other["status"]) == ("worker_failed", "completed")


def test_a_cancel_stops_the_engines_work(stage, gate):
    stage.http.cancel(held_job(stage, gate, max_tokens=2000))
    wait_for(lambda: not gate.held and not stage.server.is_busy())


def test_a_preemption_stops_the_engines_work(stage, gate):
    with stage.replaced_worker("--concurrency", "1"):
        low = held_job(stage, gate, priority="low")
        assert stage.http.run(OTHER, **JOB)["status"] == "completed"
        wait_for(lambda: not gate.held)
        assert outcomes(stage.http.result(low)) == ["preempted", "completed"]


def test_a_lost_lease_stops_the_engines_work(stage, gate):
    job_id = held_job(stage, gate)
    stage.worker.signal_all(signal.SIGSTOP)
    try:
        wait_for(lambda: stage.http.job(job_id)["status"] == "queued")
    finally:
        stage.worker.signal_all(signal.SIGCONT)
    wait_for(lambda: not gate.held)
    assert outcomes(stage.http.result(job_id)) == ["worker_lost", "completed"]


def test_a_worker_needs_neither_torch_nor_weights(stage, gate, tmp_path):
    bare = shutil.copytree(stage.folder, tmp_path / "m", ignore=shutil.ignore_patterns("model.*"))
    options = ("--redis-url", stage.deployment.redis_url, "--name", "bare", *stage.attaching(bare))
    worker = stage.deployment.run(*TOKENSPOOL, "worker", *options)
    try:
        worker.says(r"Worker \S+ serves")
        assert stage.http.run(PROMPT, model="bare", **JOB)["status"] == "completed"
        mapped = [each.path for each in psutil.Process(worker.popen.pid).memory_maps()]
        assert not [path for path in mapped if "libtorch" in path]
    finally:
        worker.terminate()


def refused_start(stage, *options):
    worker = stage.deployment.worker(*stage.attaching(), "--name", "refused", *options)
    assert worker.popen.wait(180) == 2
    assert "Traceback" not in worker.output
    return worker.output


def test_a_worker_refuses_an_engine_that_means_other_tokens(stage, gate, tmp_path):
    swapped = TOKENIZER.to_str().replace('"Zzy"', '"Zzy!"')
    other = save_model(tmp_path / "near", tokenizer=TOKENIZER.from_str(swapped))
    token = TOKENIZER.token_to_id("Zzy")
    said = refused_start(stage, "--model", str(other))
    assert f"token {token} is 'Zzy!' here and 'Zzy' there" in said
    other = save_model(tmp_path / "far", tokenizer=sentencepiece_tokenizer())
    assert "whose tokens are not those of" in refused_start(stage, "--model", str(other))


def test_a_wrong_option_is_named_at_start(stage, gate):
    other = {"vllm": "llama-server", "llama-server": "vllm"}[stage.engine]
    assert "check --engine" in refused_start(stage, "--engine", other)
    assert "check --engine-key" in refused_start(stage, "--engine-key", "wrong")
    assert "it has no model nobody" in refused_start(stage, "--engine-model", "nobody")
    assert "--context 4096 is beyond" in refused_start(stage, "--context", "4096")


def test_no_job_goes_on_with_an_engine_that_came_back_with_other_weights(stages, tmp_path):
    stage = stages("llama-server")
    stage.until_ready()
    gate, job_id = stage.gate, held_job(stage, stage.gate)
    other = LlamaServer(stage.deployment, save_model(tmp_path, intermediate_size=128))
    gate.engine_port = other.port
    try:
        gate.cut()
        assert stage.worker.popen.wait(60) == 1
        assert "now serves" in stage.worker.output
        assert outcomes(stage.http.job(job_id)) == ["worker_failed"]
    finally:
        other.process.kill()
        gate.engine_port = stage.server.port
        stage.worker.kill()
        stage.worker.start()
    assert without_usage(stage.http.events(job_id)) == stage.events(PROMPT, **JOB)
