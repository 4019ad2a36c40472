"""`tokenspool status`."""

import argparse
from typing import Any

from tokenspool.client.data import Job
from tokenspool.commands.client.connection import add_connection, connect
from tokenspool.commands.client.console import local_time, write, write_json, write_table
from tokenspool.commands.client.exits import EXIT_CODES
from tokenspool.errors import escape_controls

COLUMNS = ("model", "workers", "slots", "running", "queued", "backlog")
PHRASES = {
    "queue_seconds": "queued {:.2f} s",
    "prompt_seconds": "prompt {:.2f} s",
    "paused_seconds": "paused {:.2f} s",
    "tokens_per_second": "{:.1f} tokens/s",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "id", metavar="ID", nargs="?", help="the job; without it, each model's work is shown"
    )
    add_connection(
        parser,
        "print the whole job, with its text so far",
        "tokenspool status",
        'tokenspool status "$id"',
        'tokenspool status "$id" --json | jq -r .text',
    )
    parser.epilog = f"{parser.epilog}\n\nexit codes: 1 failed, 3 cancelled, else 0"


def run(arguments: argparse.Namespace) -> int:
    with connect(arguments) as client:
        if arguments.id is None:
            from tokenspool.client.calls import Call

            (write_json if arguments.json else _show_models)(client.send(Call("GET", "/v1/status")))
            return 0
        job = client.get(arguments.id)
    if arguments.json:
        write_json(job.raw)
    else:
        _show(job)
    return EXIT_CODES.get(job.status, 0)


def _show_models(status: dict[str, Any]) -> None:
    write_table(COLUMNS, ([str(each[name]) for name in COLUMNS] for each in status["models"]))


def _show(job: Job) -> None:
    webhook = job.webhook or {}
    facts = {
        "id": job.id,
        "status": job.status,
        "in queue": job.queue_position,
        "waiting": job.waiting_reason and job.waiting_reason["message"],
        "reason": job.finish_reason,
        "error": job.error and job.error["message"],
        "model": job.model,
        "tokens": f"{job.usage.prompt_tokens} in, {job.usage.completion_tokens} out",
        "prompt": job.prompt_progress
        and describe_prompt(job.prompt_progress["processed"], job.prompt_progress["total"]),
        "timings": describe_timings(job),
        "dropped": job.dropped_turns and f"{job.dropped_turns} of the oldest turns",
        "attempts": job.attempts,
        "worker": job.worker,
        "webhook": ": ".join(filter(None, map(webhook.get, ("status", "last_error")))),
        "created": local_time(job.created_at),
        "finished": local_time(job.finished_at),
        "expires": local_time(job.expires_at),
    }
    write(
        "".join(f"{name:<9} {escape_controls(str(fact))}\n" for name, fact in facts.items() if fact)
    )


def describe_timings(job: Job) -> str:
    timings = job.timings | {"paused_seconds": job.timings["paused_seconds"] or None}
    known = [name for name in PHRASES if timings[name] is not None]
    return ", ".join(PHRASES[name].format(timings[name]) for name in known)


def describe_prompt(processed: int, total: int) -> str:
    return f"{processed:,} of {total:,} tokens computed ({100 * processed // total}%)"
