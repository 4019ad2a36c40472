from types import SimpleNamespace

from gevent.event import Event as Signal

from tokenspool.commands.client.status import describe_timings
from tokenspool.tasks.jobs.timings import Timings
from tokenspool.web.dialects.jobs.wire import show_update
from tokenspool.web.relay.cursor import Cursor
from tokenspool.workers.serving.attempt import Attempt
from tokenspool.workers.serving.prompts import PromptReporter


def test_timings_tell_the_wait_the_prompt_the_pauses_and_the_rate(bench):
    job_id = bench.submit()
    assert bench.store.get(job_id).timings == Timings()
    bench.redis.advance(3)
    claim = bench.claim()
    bench.redis.advance(2)
    bench.append(claim, 0, [1])
    assert bench.store.get(job_id).timings == Timings(3, 2, 5, 0, None)
    bench.worker().release([claim.lease], "released")
    bench.redis.advance(4)
    bench.append(bench.claim(), 1, [1] * 10, finish_reason="stop")
    shown = SimpleNamespace(timings=bench.store.get(job_id).timings._asdict())
    assert describe_timings(shown) == "queued 3.00 s, prompt 2.00 s, paused 4.00 s, 2.5 tokens/s"


def test_a_job_that_ends_while_it_is_paused_counts_that_pause(bench):
    job_id = bench.submit()
    bench.worker().release([bench.claim().lease], "released")
    bench.redis.advance(4)
    bench.store.cancel(job_id)
    assert bench.store.get(job_id).timings.paused_seconds == 4


def test_a_prompt_s_progress_reaches_the_job_and_its_reader_until_a_token_comes(bench):
    def statuses():
        reporter.report()
        cursor.read_again()
        updates = [each for each in cursor.take() if not isinstance(each, list)]
        return "".join(show_update(each, "ndjson") for each in updates)

    job_id, attempt = bench.submit(), Attempt(bench.claim(), bytes)
    progress = {attempt: (512, 6000)}
    reporter = PromptReporter(SimpleNamespace(prompt_progress=lambda: progress), bench.worker())
    cursor = Cursor(bench.store, job_id, 0, Signal(), lambda owner: True)
    assert '"prompt_progress": {"processed": 512, "total": 6000}' in statuses()
    assert statuses() == ""
    assert bench.store.get(job_id).prompt_progress == (512, 6000)
    bench.append(attempt.claim, 0, [1])
    progress[attempt] = (1024, 6000)
    assert "prompt_progress" not in statuses()
    assert bench.store.get(job_id).prompt_progress is None
