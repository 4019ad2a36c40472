"""`tokenspool cancel`."""

import argparse

from tokenspool.commands.client.connection import add_connection, connect
from tokenspool.commands.client.console import tell, write_json
from tokenspool.commands.client.exits import reports_errors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="+", metavar="ID", help="the jobs")
    add_connection(
        parser,
        "print each job as a line of JSON",
        'tokenspool cancel "$id"',
        "tokenspool jobs --status queued --json | jq -r .id | xargs tokenspool cancel",
    )


def run(arguments: argparse.Namespace) -> int:
    with connect(arguments) as client:

        @reports_errors
        def cancel(job_id: str) -> int:
            job = client.cancel(job_id)
            if arguments.json:
                write_json(job.raw)
            tell(f"{job.id} {'is' if job.status == 'cancelled' else 'had already'} {job.status}.")
            return 0

        # One id that is unknown must not leave the others running.
        return max([cancel(job_id) for job_id in arguments.ids])
