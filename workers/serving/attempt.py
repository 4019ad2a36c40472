"""One attempt at a job: the tokens that it has made, and how many of them the log has."""

from collections.abc import Callable
from dataclasses import replace

from tokenspool.tasks.jobs.events import (
    TokenLogprob,
    check_after,
    next_check,
    pack_tokens,
    store_token,
)
from tokenspool.tasks.jobs.leases import CLEARING_TOKENS, Append, Claim
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.engine.results import Failure, Interruption, Logprobs, Output, Report
from tokenspool.workers.serving.prompt_scores import PromptScores

# After an outage, a backlog goes in pieces, so that no call holds Redis for long.
MAX_TOKENS_PER_APPEND = 128
MAX_SCORED_TOKENS_PER_APPEND = 32
# Logged tokens are kept to send again, should Redis come back without its last writes.
TOKENS_KEPT = 4096


class Attempt:
    """One lease on a job. It is the engine's key, since a worker can claim a job twice."""

    def __init__(self, claim: Claim, token_bytes: Callable[[int], bytes]):
        self.claim = claim
        self._token_bytes = token_bytes
        self.is_over = False
        self.is_cleared = False  # whether it has run well enough to cancel its job's crashes
        self.flushes_apart = 1
        self.interruption: Interruption | None = None
        self.scores: PromptScores | None = None
        self._token_ids: list[int] = []
        self._texts: list[str] = []
        self._logprobs: list[Logprobs] = []  # one for each token, or none
        # `_before` tokens precede those kept here, and the log has `logged`. Each has a checksum.
        self._before = self.logged = claim.tokens
        self._check_before = self._check = 0
        # Beyond this many tokens, all are this attempt's own and hold no text back.
        self._plain_after = claim.tokens
        self._is_cut_short = False
        self._prompt: list[int] = []
        self.last: Output | None = None
        self._error: dict[str, str] | None = None

    def fit(self, spec: JobSpec, context_length: int) -> JobSpec:
        """End the attempt where this worker's context does, if that comes before `max_tokens`."""
        room = context_length - len(spec.prompt)
        self._is_cut_short = room < spec.max_tokens
        return replace(spec, max_tokens=room) if self._is_cut_short else spec

    def continue_from(self, prompt: list[int], tokens: int, check: int) -> None:
        self._prompt = prompt
        self._before = self.logged = self._plain_after = tokens
        self._check_before = self._check = check

    def record(self, result: Report) -> bool:
        """Keep a result. Return whether it is the attempt's last."""
        if isinstance(result, Output):
            _, token, text, held, _, finish_reason, logprobs, prompt_logprobs = self.last = result
            self._token_ids.append(token)
            self._texts.append(text)
            if held:
                self._plain_after = self._before + len(self._token_ids)
            if logprobs:
                self._logprobs.append(logprobs)
            if prompt_logprobs and not self._before:
                self.scores = PromptScores(self._prompt, prompt_logprobs, self._with_bytes)
            return finish_reason is not None
        if isinstance(result, Interruption):
            self.interruption = result
        elif isinstance(result, Failure):
            self._error = {"code": "generation_failed", "message": result.message}
        return True

    def _with_bytes(self, token: int, logprobs: Logprobs) -> list[TokenLogprob]:
        pairs = [(token, logprobs.logprob), *logprobs.top]
        return [TokenLogprob(each, self._token_bytes(each), logprob) for each, logprob in pairs]

    def unwritten(self) -> Append:
        """Return the next of what the log lacks."""
        start = self.logged - self._before
        most = MAX_SCORED_TOKENS_PER_APPEND if self._logprobs else MAX_TOKENS_PER_APPEND
        some = slice(start, start + most)
        token_ids, texts = self._token_ids[some], self._texts[some]
        rows = (
            list(map(self._with_bytes, token_ids, self._logprobs[some])) if self._logprobs else ()
        )
        if len(token_ids) == 1:
            entry = store_token(
                token_ids[0], texts[0], next_check(self._check, token_ids[0]), *rows
            )
        else:
            entry = pack_tokens(self._check, token_ids, texts, rows)
        last, is_all = self.last, start + len(token_ids) == len(self._token_ids)
        reason = "error" if self._error else last and last.finish_reason
        if reason == "length" and self._is_cut_short:
            reason = "outgrown"  # The store looks for a worker with a longer context.
        fields = (
            self.claim.job_id,
            self.claim.lease,
            self.logged,
            len(token_ids),
            entry,
            "".join(texts),
            last.held if last and is_all else "",
            last.cached_tokens if last else 0,
            self.scores.sent_bytes if self.scores else 0,
            reason if is_all else None,
            self._error,
            self.logged > self._plain_after,
        )
        return tuple.__new__(Append, fields)

    def confirm(self, logged: int) -> bool:
        """Note how many tokens the log has. False if it lacks some that are no longer here."""
        if logged < self._before:
            return False
        if logged < self.logged:
            self.logged, self._check = self._before, self._check_before
        if self.scores and not logged:
            self.scores.start_again()  # Redis has lost them.
        new = self._token_ids[self.logged - self._before : logged - self._before]
        self.logged, self._check = logged, check_after(self._check, new)
        self.is_cleared = logged - self.claim.tokens >= CLEARING_TOKENS
        if logged - self._before >= 2 * TOKENS_KEPT:
            self._check_before = check_after(self._check_before, self._token_ids[:TOKENS_KEPT])
            del self._token_ids[:TOKENS_KEPT], self._texts[:TOKENS_KEPT]
            del self._logprobs[:TOKENS_KEPT]
            self._before += TOKENS_KEPT
            self.scores = None
        return True

    @property
    def is_written(self) -> bool:
        return self.logged == self._before + len(self._token_ids)
