"""Attaching to an engine: wait for it, learn what it serves, and prove that we mean the same."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePath

from tokenizers import Tokenizer

from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import MAX_SLOTS, WorkerSettings
from tokenspool.tasks.jobs.spec import IMAGE_ABILITIES
from tokenspool.tasks.models.model import Model, Offer
from tokenspool.tasks.models.token_bytes import TokenBytes
from tokenspool.tasks.monitoring.readiness import Trouble
from tokenspool.tasks.open_files import allow_files
from tokenspool.workers.engine.text import Vocabulary
from tokenspool.workers.outside.engines.interface import OutsideEngine, Served, Status, Tokens
from tokenspool.workers.outside.engines.registry import ENGINES
from tokenspool.workers.outside.errors import (
    EngineError,
    OverloadedError,
    RefusedError,
    UnreachableError,
)
from tokenspool.workers.outside.health import (
    RETRY_EVERY,
    Health,
    answering,
    embed_one_token,
    engine_trouble,
    make_one_token,
)
from tokenspool.workers.outside.http import HttpClient
from tokenspool.workers.outside.images import IMAGE_PATIENCE, ImagePrompts
from tokenspool.workers.outside.proof import find_mismatch
from tokenspool.workers.outside.source import AttachedSource

log = logging.getLogger(__name__)

REMIND_EVERY = 30
MIN_PROOF_SECONDS = 120


def attach(
    model: Model, settings: WorkerSettings, on_wait: Callable[[Trouble], None]
) -> AttachedSource:
    """Attach to the engine at `settings.engine_url`, however long it takes to come up."""
    allow_files(4 * MAX_SLOTS)
    tokenizer = Tokenizer.from_str(model.identity.tokenizer)
    token_bytes = TokenBytes(tokenizer)
    http = HttpClient(settings.engine_url, settings.engine_key)
    tokens = Tokens(token_bytes, model.identity.vocabulary_size)
    engine = ENGINES[settings.engine].client(http, settings.engine_model, tokens)

    remind_at = 0.0
    while True:
        try:
            return asyncio.run(_attach(engine, model, tokenizer, token_bytes, settings))
        except EngineError as error:
            where = f"{engine.name} at {http.url}"
            if isinstance(error, RefusedError):
                raise StartError(f"cannot attach to {where}: {error}") from error
            if time.monotonic() > remind_at:
                log.info("Waiting for %s: %s", where, error)
                remind_at = time.monotonic() + REMIND_EVERY
            on_wait(engine_trouble(engine, error))
            time.sleep(RETRY_EVERY)


async def _attach(
    engine: OutsideEngine,
    model: Model,
    tokenizer: Tokenizer,
    token_bytes: TokenBytes,
    settings: WorkerSettings,
) -> AttachedSource:
    async with answering(max(settings.step_timeout, MIN_PROOF_SECONDS)):
        served, longest = await engine.status()
        size = model.identity.vocabulary_size
        mismatch = await find_mismatch(engine, tokenizer, token_bytes, size, served.vocabulary_size)
        if mismatch:
            raise StartError(
                f"{engine.name} serves {served.model}, whose tokens are not those of"
                f" {settings.model}: {mismatch}. Give --model the model that the engine serves."
            )
        if embeds := settings.task == "embed":
            model = await _as_embedder(engine, model, settings)
        else:
            await make_one_token(engine)
            model = await _with_vision(engine, model, tokenizer)
        version = await engine.version()
        slots = settings.concurrency or min(await engine.slots(longest), MAX_SLOTS)
    if (settings.context or 0) > longest:
        raise StartError(f"--context {settings.context} is beyond {engine.name}'s {longest}")
    vision = model.name.vision
    abilities = engine.abilities + (IMAGE_ABILITIES if vision else ())
    offer = Offer(settings.context or longest, engine.name, () if embeds else abilities)
    model = as_served(model, served, settings)
    vocabulary = Vocabulary(tokenizer, model.identity.vocabulary_size)
    # Built on first use, this would delay a job. If it fails, only jobs with a grammar do.
    with contextlib.suppress(Exception):
        if not embeds:
            vocabulary.for_grammars()
    log.info(
        "Attached to %s %s, which serves %s with a context of %d",
        *(engine.name, version, served.adapter or served.model, longest),
    )
    timeout = settings.step_timeout * (IMAGE_PATIENCE if vision else 1)
    health = Health(engine, Status(served, offer.context_length), slots, timeout, embeds)
    facts = {"device": engine.name, "engine_version": version}
    image_prompts = ImagePrompts(vision, tokenizer, token_bytes) if vision else None
    return AttachedSource(health, model, offer, vocabulary, token_bytes, facts, image_prompts)


async def _with_vision(engine: OutsideEngine, model: Model, tokenizer: Tokenizer) -> Model:
    """Whatever the model's files say, the engine decides whether it takes images."""
    try:
        vision = await engine.vision(model, tokenizer)
    except (OverloadedError, UnreachableError):
        raise
    except EngineError as error:
        await engine.status()  # This raises if the engine is only down, so that we try again.
        log.warning("The model takes only text, since %s takes no image: %s", engine.name, error)
        vision = None
    return Model(replace(model.name, vision=vision), model.identity)


async def _as_embedder(engine: OutsideEngine, model: Model, settings: WorkerSettings) -> Model:
    """Learn the size of the engine's vectors.

    Engines differ in their pooling and scaling, so each kind's vectors are of a model of its own.
    """
    try:
        vector = await embed_one_token(engine)
    except (OverloadedError, UnreachableError):
        raise
    except EngineError as error:
        await engine.status()  # This raises if the engine is only down, so that we try again.
        cure = f"start it with {engine.how_to_embed}, or give --task generate"
        raise StartError(f"{engine.name} makes no embeddings ({error}); {cure}") from error
    weights = f"{model.identity.weights}:{engine.name}"
    identity = replace(model.identity, weights=weights, task="embed", dimensions=len(vector) // 4)
    return Model(model.name.of_embedder(settings.matryoshka), identity)


def as_served(model: Model, served: Served, settings: WorkerSettings) -> Model:
    """Count in the identity whatever sets the engine's weights apart from those of --model.

    Its files may lie elsewhere on its own machine, so only the last part of a path counts.
    """
    theirs = _model_name(served.model)
    other_weights = "" if theirs == _model_name(settings.model) else theirs
    parts = (other_weights, served.quantization, settings.engine_quantization)
    identity = replace(
        model.identity,
        vocabulary_size=served.vocabulary_size or model.identity.vocabulary_size,
        quantization=" ".join(filter(None, (model.identity.quantization, *parts))),
        adapter=model.identity.adapter or _model_name(served.adapter),
    )
    return Model(model.name, identity)


def _model_name(path: str) -> str:
    parts = PurePath(path).parts
    # The hub's cache keeps a model in models--OWNER--NAME/snapshots/COMMIT.
    if len(parts) >= 3 and parts[-2] == "snapshots":
        return parts[-3].rpartition("--")[2]
    return PurePath(path).name
