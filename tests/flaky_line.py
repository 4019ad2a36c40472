"""A TCP proxy in front of a test's own API. Each connection in turn suffers the next mishap."""

import contextlib
import socket
import socketserver
import threading
import time
from urllib.parse import urlsplit


class Connection(socketserver.BaseRequestHandler):
    def handle(self):
        line = self.server
        line.arrivals.append(time.monotonic())
        kind, detail = line.mishaps.pop(0) if line.mishaps else ("cut", 2**40)
        with contextlib.suppress(OSError):
            if kind == "answer":
                self.request.sendall(detail)
                while self.request.recv(65536):
                    pass
                return
            with socket.create_connection(line.target) as api:
                threading.Thread(target=self._forward, args=[api], daemon=True).start()
                while data := api.recv(65536):
                    self.request.sendall(data[:detail])
                    if (detail := detail - len(data)) <= 0:
                        break
                if kind == "stall":
                    line.closing.wait()
            self.request.shutdown(socket.SHUT_RDWR)

    def _forward(self, api):
        with contextlib.suppress(OSError):
            while data := self.request.recv(65536):
                api.sendall(data)
            api.shutdown(socket.SHUT_RDWR)


class FlakyLine(socketserver.ThreadingTCPServer):
    """A mishap is ("cut", bytes let through), ("stall", the same) or ("answer", a whole answer)."""

    daemon_threads = True

    def __init__(self, url, *mishaps):
        super().__init__(("127.0.0.1", 0), Connection)
        self.target = ("127.0.0.1", urlsplit(url).port)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.mishaps, self.arrivals, self.closing = list(mishaps), [], threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *failure):
        self.closing.set()
        self.shutdown()
        self.server_close()


def answer(status, headers="", body=""):
    headers += f"Connection: close\r\nContent-Length: {len(body)}\r\n"
    return "answer", f"HTTP/1.1 {status}\r\n{headers}\r\n{body}".encode()


@contextlib.contextmanager
def dead_url():
    """A port that the test holds, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
