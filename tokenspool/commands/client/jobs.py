"""`tokenspool jobs`."""

import argparse

from tokenspool.client.data import Job
from tokenspool.commands.client.connection import add_connection, connect
from tokenspool.commands.client.console import local_time, tell, write, write_json
from tokenspool.commands.client.request import pair
from tokenspool.errors import escape_controls
from tokenspool.options import whole

ROW = "{:<44}  {:<9}  {:<19}  {:>6}  {}\n"
MAX_PROMPT_CHARACTERS = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--status", default="", help="queued, running, completed, failed or cancelled; or a list"
    )
    parser.add_argument(
        "--metadata", action="append", type=pair, metavar="KEY=VALUE", help="may be repeated"
    )
    parser.add_argument(
        "--search",
        default="",
        metavar="TEXT",
        help='words and "quoted phrases" that must all be in its request, text or metadata',
    )
    parser.add_argument(
        "--limit", type=whole(0, 10**9), default=20, metavar="N", help="0 is all (default: 20)"
    )
    add_connection(
        parser,
        "print each job as a line of JSON",
        "tokenspool jobs --status queued,running",
        """tokenspool jobs --search '"late delivery" refund'""",
        "tokenspool jobs --metadata customer=acme --limit 0 --json",
    )


def run(arguments: argparse.Namespace) -> int:
    metadata, listed = dict(arguments.metadata or ()), 0
    with connect(arguments) as client:
        for job in client.list(
            arguments.status,
            metadata=metadata,
            search=arguments.search,
            limit=arguments.limit or None,
        ):
            listed += 1
            if arguments.json:
                write_json(job.raw)
                continue
            if listed == 1:
                write(ROW.format("ID", "STATUS", "CREATED", "TOKENS", "PROMPT"))
            created, tokens = local_time(job.created_at), job.usage.completion_tokens
            write(ROW.format(job.id, job.status, created, tokens, _prompt_start(job)))
    if not listed:
        tell("There are no such jobs.")
    return 0


def _prompt_start(job: Job) -> str:
    messages = job.request.get("messages")
    plain = job.request.get("prompt") or job.request.get("query")
    prompt = messages[-1].get("content") if messages else plain
    if messages and isinstance(prompt, list):
        prompt = " ".join(str(part.get("text", f"[{part.get('type')}]")) for part in prompt)
    text = " ".join(prompt[:1000].split()) if isinstance(prompt, str) else ""
    return escape_controls(
        text if len(text) <= MAX_PROMPT_CHARACTERS else f"{text[:MAX_PROMPT_CHARACTERS]}..."
    )
