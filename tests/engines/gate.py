"""A proxy in front of a test's own engine. It holds a stream at a chosen event, or answers itself.

A tiny model ends a job before anything could be killed in the middle of it. While the engine is
down, the gate answers 503, as a gateway does.
"""

import contextlib
import json
import select
import socket
import socketserver
import threading
from http.client import parse_headers


class Call(socketserver.StreamRequestHandler):
    def handle(self):
        line = self.rfile.readline()
        headers = parse_headers(self.rfile)
        content = self.rfile.read(int(headers.get("Content-Length", 0)))
        body = json.loads(content or "{}")
        with contextlib.suppress(OSError):
            rule = self.server.rule(body) if "prompt" in body else None
            if isinstance(rule, bytes):
                self.request.sendall(rule)
                return
            head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            with socket.socket() as engine:
                if engine.connect_ex(("127.0.0.1", self.server.engine_port)):
                    self.request.sendall(error(503, "No healthy upstream"))
                    return
                engine.sendall(line + f"{head}\r\n".encode() + content)
                self._forward(engine, rule)

    def _forward(self, engine, events):
        pending = b""
        while self.request not in select.select([engine, self.request], [], [])[0]:
            if not (data := engine.recv(65536)):
                return
            if events is None:
                self.request.sendall(data)
                continue
            *whole, pending = (pending + data).split(b"\n\n")
            # On a busy machine vLLM puts many tokens in one event, so the end may come early.
            passed = [each for each in whole[:events] if b'"finish_reason":"' not in each]
            self.request.sendall(b"".join(each + b"\n\n" for each in passed))
            if (events := events - len(whole)) <= 0 or len(passed) < len(whole):
                self._hold()
                return

    def _hold(self):
        self.server.held.add(self)
        try:
            self.request.recv(1)
        finally:
            self.server.held.discard(self)


class Gate(socketserver.ThreadingTCPServer):
    """`rule` gets each generation's body. It returns None, a whole answer, or a count of events."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, engine_port):
        super().__init__(("127.0.0.1", 0), Call)
        self.engine_port, self.url = engine_port, f"http://127.0.0.1:{self.server_address[1]}"
        self.held = set()
        self.open()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def open(self):
        self.rule = lambda body: None

    def hold_after(self, events):
        self.rule = lambda body: events if body.get("stream") else None

    def cut(self):
        for call in list(self.held):
            with contextlib.suppress(OSError):
                call.request.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *failure):
        self.shutdown()
        self.server_close()


def error(status, message):
    body = json.dumps({"error": {"code": status, "message": message}})
    return f"HTTP/1.1 {status} No\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
