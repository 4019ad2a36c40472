import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Peer(BaseHTTPRequestHandler):
    """Serves the model `small`, and makes one token too few for any other."""

    def do_GET(self):
        self._answer(json.dumps({"data": [{"id": "small"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        count = body["max_tokens"] - (body["model"] != "small")
        last = {"choices": [], "usage": {"completion_tokens": count}}
        events = [*[{"choices": [{"text": " a"}]}] * count, last]
        self._answer("".join(f"data: {each}\n\n" for each in [*map(json.dumps, events), "[DONE]"]))

    def _answer(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def peer():
    with ThreadingHTTPServer(("127.0.0.1", 0), Peer) as server:
        server.url, server.bodies = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
