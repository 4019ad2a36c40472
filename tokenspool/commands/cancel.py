"""`tokenspool cancel`."""

import argparse

from tokenspool.commands import session
from tokenspool.commands.session import tell, write_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="+", metavar="ID", help="the jobs")
    session.add_connection(
        parser,
        "print each job as a line of JSON",
        'tokenspool cancel "$id"',
        "tokenspool jobs --status queued --json | jq -r .id | xargs tokenspool cancel",
    )


@session.reporting
def run(arguments: argparse.Namespace) -> int:
    with session.connect(arguments) as client:

        @session.reporting
        def cancel(each: argparse.Namespace) -> int:
            job = client.cancel(each.id)
            if arguments.json:
                write_json(job.raw)
            tell(f"{job.id} {'is' if job.status == 'cancelled' else 'had already'} {job.status}.")
            return 0

        # One id that is unknown must not leave the others running.
        return max([cancel(argparse.Namespace(id=job_id)) for job_id in arguments.ids])
