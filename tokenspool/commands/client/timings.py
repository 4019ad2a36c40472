"""A job's timings and its prompt's progress, in words."""

from tokenspool.client.data import Job

PHRASES = {
    "queue_seconds": "queued {:.2f} s",
    "prompt_seconds": "prompt {:.2f} s",
    "paused_seconds": "paused {:.2f} s",
    "tokens_per_second": "{:.1f} tokens/s",
}


def describe_timings(job: Job) -> str:
    timings = job.timings | {"paused_seconds": job.timings["paused_seconds"] or None}
    known = [name for name in PHRASES if timings[name] is not None]
    return ", ".join(PHRASES[name].format(timings[name]) for name in known)


def describe_prompt(processed: int, total: int) -> str:
    return f"{processed:,} of {total:,} tokens computed ({100 * processed // total}%)"
