"""A webhook receiver on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from benchmarks.rig import wait_for

SECRET = "whsec_dGhlIHRlc3RzJyBvd24gc2lnbmluZyBrZXkh"


class Arrival(NamedTuple):
    path: str
    headers: dict
    body: bytes

    @property
    def event(self):
        return json.loads(self.body)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        receiver, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        status = receiver.statuses.pop(0) if receiver.statuses else receiver.then
        receiver.arrivals.append(Arrival(self.path, dict(self.headers), body))
        if status == "hang":
            receiver.closing.wait()
            return
        self.send_response(status)
        self.send_header("Location", f"{receiver.url}/moved")
        self.end_headers()

    def log_message(self, *arguments):
        pass


class Receiver(ThreadingHTTPServer):
    """It answers with each of `statuses` in turn, and with `then` after them."""

    def __init__(self, *statuses, then=200, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.statuses, self.then, self.arrivals = list(statuses), then, []
        self.closing = threading.Event()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def until(self, count=1):
        wait_for(lambda: len(self.arrivals) >= count, what=f"{count} webhook events")
        return self.arrivals[count - 1]

    def __exit__(self, *failure):
        self.closing.set()
        self.shutdown()
        self.server_close()
