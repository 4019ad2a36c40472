"""What costs nothing: bare Flask routes, and a worker of any task with a real tokenizer."""

import json
import sys
from dataclasses import replace
from typing import cast

import numpy as np
from flask import Flask, Response, jsonify, request
from tokenizers import Tokenizer

from benchmarks.rig import Rig
from benchmarks.serving import chat_worker
from benchmarks.serving.free_worker import FreeSource, serve_source
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.jobs.spec import ABILITIES, IMAGE_ABILITIES, Kind
from tokenspool.tasks.models.model import Identity, Model, Name, Offer
from tokenspool.tasks.models.vision import Vision
from tokenspool.workers.pooling.batcher import Batcher
from tokenspool.workers.pooling.source import PoolingSource

CONTENT = (
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content or [] %}{{ part.text or '<image>' }}{% endfor %}{% endif %}"
)
TEMPLATE = chat_worker.TEMPLATE.replace("{{ m.content }}", CONTENT)
VECTOR = np.random.default_rng(0).standard_normal(768, np.float32)
ROWS = {"embed": VECTOR, "rerank": VECTOR[:1]}

bare = Flask(__name__)


@bare.post("/")
def answer() -> Response:
    asked = request.get_json(force=True)
    if not asked.get("stream"):
        return jsonify(text=" word" * asked["max_tokens"])
    events = (f"data: {json.dumps({'text': ' word'})}\n\n" for _ in range(asked["max_tokens"]))
    return Response(events, mimetype="text/event-stream")


@bare.get("/<int:size>")
def page(size: int) -> str:
    return " " * size


@bare.post("/v1/traces")
def collect() -> str:
    request.get_data()
    return ""


def serve_bare(rig: Rig) -> str:
    """Serve these routes as the API's are served, and return the URL."""
    gunicorn = sys.executable, "-m", "gunicorn", "--no-control-socket", "--keep-alive", "600"
    server = rig.run(*gunicorn, "-k", "gevent", "-b", "127.0.0.1:0", f"{__name__}:bare")
    return server.says(r"Listening at: (\S+) ")[1]


def source_for(settings: WorkerSettings) -> FreeSource | PoolingSource:
    """Serve under the task's name, with the tokenizer's file that is given as the model."""
    tokenizer = Tokenizer.from_file(settings.model)
    tokenizer.add_special_tokens(["<image>", "<row>"])
    identity = Identity("1", 200_000, [], tokenizer.to_str())
    if settings.task in ROWS:
        task, row = cast(Kind, settings.task), ROWS[settings.task]
        identity = replace(identity, task=task, dimensions=len(row) * (task == "embed"))
        batcher = Batcher(lambda inputs: np.tile(row, (len(inputs), 1)), 8192, 0)
        return PoolingSource(Model(Name(task), identity), Offer(8192, abilities=()), 4, batcher, {})
    row_id = tokenizer.get_vocab()["<row>"]
    vision = Vision("lines", "<image>", "<row>", row_id, edge=32, longest_edge=1024)
    source = FreeSource(256)
    source.model = Model(Name("m", TEMPLATE, vision=vision), identity)
    source.offer = Offer(2**20, abilities=ABILITIES + IMAGE_ABILITIES)
    return source


if __name__ == "__main__":
    serve_source(source_for)
