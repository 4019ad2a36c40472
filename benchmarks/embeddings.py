"""Embed and rerank over HTTP and with sentence-transformers: python -m benchmarks.embeddings

The library is no dependency of the project, so it must be on the path for this. Each side has all
of the cores in its turn.
"""

import argparse
import base64
import importlib
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import httpx2
import numpy as np
from numpy.typing import NDArray

from benchmarks.rig import Rig

Numbers = NDArray[np.float32]
Side = Callable[[list[str]], Numbers]
TEXTS_PER_REQUEST = 2048
QUERY = "How does a generator resume after a yield?"
SHORT_DOCUMENT = "A generator goes on from where it last yielded a value."
SHORT_CALLS = 100


def sample_texts(count: int) -> list[str]:
    """Draw headings, sentences and paragraphs from the manual that comes with Python."""
    parts = (part for topic in topics.values() for part in re.split(r"\n\s*\n", topic))
    texts = sorted({" ".join(part.split()) for part in parts if re.search("[a-z]{3}", part)})
    order = np.random.default_rng(0).permutation(max(count, len(texts)))[:count]
    return [texts[index % len(texts)] for index in order]


def embed(client: httpx2.Client, texts: list[str]) -> Numbers:
    body = {"input": texts, "encoding_format": "base64", "truncation": "auto"}
    data = client.post("/v1/embeddings", json=body).raise_for_status().json()["data"]
    return np.stack([np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in data])


def rerank(client: httpx2.Client, texts: list[str]) -> Numbers:
    body = {"query": QUERY, "documents": texts}
    results = client.post("/v1/rerank", json=body).raise_for_status().json()["results"]
    in_order = sorted(results, key=lambda each: each["index"])
    return np.array([each["relevance_score"] for each in in_order], np.float32)


def in_requests(side: Side, texts: list[str]) -> Numbers:
    starts = range(0, len(texts), TEXTS_PER_REQUEST)
    return np.concatenate([side(texts[start : start + TEXTS_PER_REQUEST]) for start in starts])


def timed(side: Side, texts: list[str], rounds: int) -> tuple[float, Numbers]:
    """Return the median of the seconds, and the last result."""
    seconds = []
    for _ in range(rounds):
        began = time.perf_counter()
        result = side(texts)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), result


def race(task: str, sides: tuple[Side, Side], texts: list[str], short: str, rounds: int) -> None:
    """Print a row of the table. Our side comes first."""
    rates, results, waits = [], [], []
    for side in sides:
        side(texts[:32])
        seconds, result = timed(side, texts, rounds)
        rates.append(len(texts) / seconds)
        results.append(result)
        waits.append(1000 * timed(side, [short], SHORT_CALLS)[0])
    print(
        f"| {task} | {rates[0]:,.0f} | {rates[1]:,.0f} | {rates[0] / rates[1]:.2f}"
        f" | {waits[0]:.1f} | {waits[1]:.1f} | {abs(results[0] - results[1]).max():.1e} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--device", default="cpu", help="cpu, or a GPU's number")
    parser.add_argument("--dtype", default="auto", help="of our workers")
    parser.add_argument("--batch-size", type=int, default=32, help="the library's; its default")
    arguments = parser.parse_args()
    try:
        library = importlib.import_module("sentence_transformers")
    except ImportError as error:
        parser.error(f"{error}; docs/use/embeddings.md says how to install it")
    with Rig() as rig:
        rig.redis()
        api = rig.api()
        options = ("--device", arguments.device, "--dtype", arguments.dtype)
        workers = [
            rig.worker("--model", m, *options) for m in (arguments.model, arguments.reranker)
        ]
        device = "cpu" if arguments.device == "cpu" else f"cuda:{arguments.device}"
        embedder = library.SentenceTransformer(arguments.model, device=device)
        reranker = library.CrossEncoder(arguments.reranker, device=device)
        for worker in workers:
            worker.says("serves")

        def predict(texts: list[str]) -> Any:
            pairs = [(QUERY, text) for text in texts]
            return reranker.predict(pairs, batch_size=arguments.batch_size)

        encode = partial(embedder.encode, batch_size=arguments.batch_size)
        texts = sample_texts(arguments.texts)
        print(f"{len(texts):,} texts; the library is sentence-transformers {library.__version__}\n")
        print("| Task | Texts/s | Library's | Ratio | One query, ms | Library's | Largest error |")
        print("|---" * 7 + "|")
        with httpx2.Client(base_url=api.url, timeout=None, trust_env=False) as client:
            tasks = ("Embed", embed, encode, QUERY), ("Rerank", rerank, predict, SHORT_DOCUMENT)
            for task, call, theirs, short in tasks:
                ours = partial(in_requests, partial(call, client))
                race(task, (ours, theirs), texts, short, arguments.rounds)


if __name__ == "__main__":
    main()
