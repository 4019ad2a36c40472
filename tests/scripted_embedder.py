"""What a scripted worker serves with `--task embed` or `rerank`: the real batcher, over hashes.

A vector's last number is its worker's pid. With `--hold`, it stands still at an input that has the
word "stop". An input with "end" overflows.
"""

import os
import time

import numpy as np

from tests.tiny_embedders import wordpiece_tokenizer
from tokenspool.tasks.models.model import Identity, Model, Name, Offer
from tokenspool.workers.pooling.batcher import Batcher
from tokenspool.workers.pooling.source import PoolingSource

TOKENIZER = wordpiece_tokenizer()
DIMENSIONS, CONTEXT = 8, 16
PROMPTS = {"query": "tell me: "}


def numbers_for(given):
    """All but the last number of the vector of a text, or of token ids."""
    tokens = TOKENIZER.encode(given).ids if isinstance(given, str) else given
    return np.random.default_rng(tokens).standard_normal(DIMENSIONS - 1, np.float32).tolist()


def score_for(query, document):
    pair = TOKENIZER.encode(query, document)
    return _score(pair.ids, pair.type_ids.index(1))


def _score(tokens, split):
    return np.inf if TOKENIZER.token_to_id("end") in tokens else numbers_for([*tokens, split])[0]


class HoldingBatcher(Batcher):
    def step(self):
        if any(TOKENIZER.token_to_id("stop") in job.inputs[0] for job in self._jobs.values()):
            time.sleep(0.02)
            return []
        return super().step()


def scripted_embedder(name="embedder", holds=False):
    def vector_of(tokens):
        return [
            *numbers_for(tokens),
            np.inf if TOKENIZER.token_to_id("end") in tokens else os.getpid(),
        ]

    def encode(inputs):
        return np.array(list(map(vector_of, inputs)), np.float32)

    size = TOKENIZER.get_vocab_size()
    identity = Identity("1", size, [], TOKENIZER.to_str(), task="embed", dimensions=DIMENSIONS)
    offer = Offer(CONTEXT, abilities=())
    model = Model(Name(name, prompts=PROMPTS, matryoshka=[3, 4]), identity)
    batcher = (HoldingBatcher if holds else Batcher)(encode, 256, 0)
    return PoolingSource(model, offer, 4, batcher, {"device": "cpu"})


def scripted_reranker(name="reranker", holds=False):
    def encode(pairs):
        return np.array([[_score(pair, pair.split)] for pair in pairs], np.float32)

    identity = Identity("1", TOKENIZER.get_vocab_size(), [], TOKENIZER.to_str(), task="rerank")
    batcher = (HoldingBatcher if holds else Batcher)(encode, 256, 0)
    offer = Offer(CONTEXT, abilities=())
    return PoolingSource(Model(Name(name), identity), offer, 4, batcher, {"device": "cpu"})
