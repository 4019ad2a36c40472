"""Measure the batch command's own time and memory on big files: python -m benchmarks.sheets

The server is a stand-in that answers every row at once, and its time is left out.
"""

import argparse
import json
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.plan_accuracy import high_water_mark
from benchmarks.rig import TOKENSPOOL, Process
from benchmarks.serving.stage import cpu_seconds, report

ANSWER = {
    "text": "The customer cannot print, and asks for a technician.",
    "finish_reason": "stop",
    "usage": {"prompt_tokens": 40, "completion_tokens": 12},
}
RESULT = b'{"line":%d,"error":null,"response":{"body":' + json.dumps(ANSWER).encode() + b"}}\n"


class StandIn(BaseHTTPRequestHandler):
    """The routes that the command calls. A file's id, and a batch's, is its count of lines."""

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v1/files":
            self._send({"id": str(body.count(b'{"custom_id":'))})
        elif self.path == "/v1/batches":
            self._send(_completed(json.loads(body)["input_file_id"]))
        else:
            self._send({"id": "job"})

    def do_GET(self) -> None:
        lines = self.path.split("/")[3]
        if self.path.endswith("/content"):
            self._send(b"".join(RESULT % line for line in range(1, int(lines) + 1)))
        else:
            self._send(_completed(lines))

    def do_DELETE(self) -> None:
        self._send({})

    def log_message(self, format: str, *arguments: Any) -> None:
        pass

    def _send(self, body: bytes | dict[str, Any]) -> None:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


def _completed(lines: str) -> dict[str, Any]:
    counts = {"completed": int(lines), "failed": 0}
    names = dict.fromkeys(("id", "input_file_id", "output_file_id"), lines)
    return {
        **names,
        "status": "completed",
        "request_counts": counts,
        "paused_at": None,
        "errors": None,
    }


class Cost(NamedTuple):
    cpu_seconds: float
    megabytes: float


def write_input(path: Path, rows: int, padding: int) -> None:
    with path.open("w") as file:
        file.write("id,body\n" if path.suffix == ".csv" else "")
        for n in range(rows):
            body = (
                f"Ticket {n * 7919 % rows}: the printer jams, and shows E{n % 97}.{'x' * padding}"
            )
            line = f'{n},"{body}"' if path.suffix == ".csv" else f'{{"id": {n}, "body": "{body}"}}'
            file.write(f"{line}\n")


def run_rows(kind: str, rows: int, padding: int = 0) -> Cost:
    """Run a file of so many rows from start to end, in a process of its own."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandIn)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server, tempfile.TemporaryDirectory() as folder:
        source, out, log = (Path(folder, name) for name in (f"in.{kind}", f"out.{kind}", "log"))
        write_input(source, rows, padding)
        options = ["--template", "Summarise: {body}", "--max-tokens", "40", "--out", str(out)]
        options += ["--url", f"http://127.0.0.1:{server.server_port}"]
        command = Process([*TOKENSPOOL, "batch", str(source), *options], log)
        try:
            cost = _cost_until_exit(command)
        finally:
            command.kill()
            server.shutdown()
        if f": {rows:,} completed." not in command.output:
            raise RuntimeError(f"The command failed:\n{command.output}")
    return cost


def _cost_until_exit(command: Process) -> Cost:
    """Read the peak from /proc, since getrusage's includes that of the process that forked it."""
    process, peak = psutil.Process(command.popen.pid), 0
    while process.status() != psutil.STATUS_ZOMBIE:
        peak = high_water_mark(process.pid) or peak
        time.sleep(0.05)
    return Cost(cpu_seconds(process), peak / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("csv", "jsonl"))
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    print("| Measure | Figure | Target |\n|---|---|---|")
    for rows in (arguments.rows // 20, arguments.rows):
        seconds, megabytes = run_rows(arguments.kind, rows)
        figure = (
            f"{megabytes:.0f} MB at most; {seconds:.1f} CPU s, {1e6 * seconds / rows:.0f} µs a row"
        )
        report(f"{rows:,} rows of {arguments.kind}", figure, "under 300 MB; the same time a row")


if __name__ == "__main__":
    main()
