"""`tokenspool delete`."""

import argparse

from tokenspool.commands.client.connection import add_connection, connect
from tokenspool.commands.client.console import tell, write_json
from tokenspool.commands.client.exits import reports_errors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="+", metavar="ID", help="the jobs; open ones are cancelled")
    add_connection(parser, "print each erased id as a line of JSON", 'tokenspool delete "$id"')


def run(arguments: argparse.Namespace) -> int:
    with connect(arguments) as client:

        @reports_errors
        def delete(job_id: str) -> int:
            # A mistyped id must not pass for a job that was erased.
            client.delete(client.get(job_id).id)
            if arguments.json:
                write_json({"id": job_id, "deleted": True})
            tell(f"{job_id} is erased.")
            return 0

        return max([delete(job_id) for job_id in arguments.ids])
