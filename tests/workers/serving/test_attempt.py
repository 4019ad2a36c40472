from tokenspool.tasks.jobs.leases import Claim
from tokenspool.workers.engine.results import Output
from tokenspool.workers.serving.attempt import MAX_TOKENS_PER_APPEND, TOKENS_KEPT, Attempt


def attempt_with(tokens):
    attempt = Attempt(Claim("job", "lease", 1, 1, 0, False, ""), bytes)
    for number in range(1, tokens + 1):
        reason = "length" if number == tokens else None
        attempt.record(Output(attempt, number, "x", "held", 0, reason))
    return attempt


def test_a_backlog_goes_in_pieces_and_only_the_last_ends_the_job():
    attempt = attempt_with(MAX_TOKENS_PER_APPEND + 1)
    first = attempt.unwritten()
    assert (first.tokens, first.finish_reason) == (MAX_TOKENS_PER_APPEND, None)
    attempt.confirm(MAX_TOKENS_PER_APPEND)
    last = attempt.unwritten()
    assert (last.after, last.tokens) == (MAX_TOKENS_PER_APPEND, 1)
    assert last.finish_reason == "length"


def test_only_recent_tokens_are_kept_to_be_sent_again():
    attempt, fresh = attempt_with(3 * TOKENS_KEPT), attempt_with(3 * TOKENS_KEPT)
    assert attempt.confirm(2 * TOKENS_KEPT)
    assert attempt.confirm(TOKENS_KEPT + 1)
    assert fresh.confirm(TOKENS_KEPT + 1)
    assert attempt.unwritten() == fresh.unwritten()
    assert not attempt.confirm(TOKENS_KEPT - 1)
