"""Loading an embedding model or a reranker into the built-in engine."""

import json
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, normalizers

from tokenspool.errors import StartError, first_line
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.jobs.spec import Kind
from tokenspool.tasks.models.model import Model, Offer
from tokenspool.workers.checkpoints.description import describe_model
from tokenspool.workers.checkpoints.digests import digest_files, digest_parts
from tokenspool.workers.checkpoints.files import (
    SMALL_FILES,
    fetch_if_possible,
    fetch_weights,
    is_adapter,
)
from tokenspool.workers.checkpoints.task import task_of
from tokenspool.workers.engine.loading.errors import UnsupportedModelError
from tokenspool.workers.engine.loading.gpu_faults import check_devices
from tokenspool.workers.engine.loading.loader import LoadOptions
from tokenspool.workers.engine.loading.opening import (
    choose_devices,
    refusals_explained,
    set_up_thread,
)
from tokenspool.workers.engine.memory.budget import GIB
from tokenspool.workers.hardware import count_cores
from tokenspool.workers.pooling.batcher import Batcher
from tokenspool.workers.pooling.encoder import (
    Encoder,
    Pairs,
    count_weights_bytes,
    encoder_dtype,
    read_config,
)
from tokenspool.workers.pooling.recipe import MODULE_WEIGHTS, Recipe, read_json, read_recipe
from tokenspool.workers.pooling.source import PoolingSource

log = logging.getLogger(__name__)

USUAL_SLOTS = 32
# On a CPU, a step's activations stay in the caches.
STEP_TOKENS = {"cpu": 1024, "cuda": 16384}
# About as many tokens as cost the same as starting one more step.
MAX_PADDING = {"cpu": 32, "cuda": 2048}
# An allowance for the runtime and a step's activations.
WORKSPACE_BYTES = {"cpu": GIB, "cuda": 2 * GIB}
# Where neither the model nor its tokenizer has a limit.
USUAL_CONTEXT = 512
MAX_STATED_LENGTH = 10**8


def load_pooling_model(folder: Path, settings: WorkerSettings) -> PoolingSource:
    task = task_of(settings, folder)
    device, *others = choose_devices(settings.device)
    if others:
        raise StartError(f"a model that {task}s runs on one device, not on {settings.device}")
    if settings.quantize:
        raise StartError(
            f"--quantize is for models that generate text, and {settings.model} {task}s"
        )
    check_devices([device])
    threads = settings.threads or count_cores()
    enter_thread = partial(set_up_thread, device, threads)
    enter_thread()
    kernel_dir = Path(settings.kernel_dir).expanduser()
    options = LoadOptions(device, kernel_dir, settings.dtype, settings.kernels, threads)
    with refusals_explained(settings):
        recipe, pairs = _fetch(folder, settings.model, task == "rerank")
        encoder = Encoder(folder, recipe, options, pairs)
        if pairs and encoder.dimensions != 1:
            raise UnsupportedModelError(f"it gives {encoder.dimensions} scores, and not one")
    context = _context(folder, recipe, encoder.positions, settings.context)
    facts = {
        "device": str(device),
        "dtype": str(encoder.dtype).removeprefix("torch."),
        "kernels": encoder.kernels,
        "threads": threads,
        "weights_bytes": encoder.weights_bytes,
    }
    log.info("Loaded in %(dtype)s on %(device)s, %(kernels)s kernels, %(threads)d threads", facts)
    if pairs:
        log.info("It scores a query and a document of up to %d tokens together", context)
    else:
        log.info("It embeds up to %d tokens in %d dimensions", context, encoder.dimensions)
    step_tokens = settings.step_tokens or STEP_TOKENS[device.type]
    return PoolingSource(
        _describe(folder, settings, recipe, encoder, task),
        Offer(context, abilities=()),
        settings.concurrency or USUAL_SLOTS,
        Batcher(encoder, step_tokens, MAX_PADDING[device.type]),
        facts,
        enter_thread,
    )


def least_bytes(folder: Path, settings: WorkerSettings, on_gpu: bool) -> int:
    """Estimate the memory that a worker of the model needs, from its config alone."""
    with refusals_explained(settings):
        config = read_config(folder)
    # A GPU's 16-bit types have one size, and asking which it has would take a context there.
    is_half = (
        on_gpu and settings.dtype == "auto" and config.dtype in (torch.float16, torch.bfloat16)
    )
    dtype = torch.float16 if is_half else encoder_dtype(config, settings.dtype, torch.device("cpu"))
    return count_weights_bytes(config, dtype) + WORKSPACE_BYTES["cuda" if on_gpu else "cpu"]


def _fetch(folder: Path, model: str, reranks: bool) -> tuple[Recipe, Pairs | None]:
    """Complete the folder. All that can refuse the model comes before the weights' download."""
    if is_adapter(folder):
        raise UnsupportedModelError("it is an adapter; merge it into its base first")
    read_config(folder)
    fetch_if_possible(model, folder, SMALL_FILES)
    recipe, pairs = read_recipe(folder, reranks), _read_pairs(folder) if reranks else None
    fetch_weights(model, folder)
    for module in recipe.modules:
        if module.has_weights and not module.weights:
            fetch_if_possible(model, folder, [f"{module.folder.name}/{n}" for n in MODULE_WEIGHTS])
    return recipe, pairs


def _read_pairs(folder: Path) -> Pairs:
    """Learn how the tokenizer joins two texts, and refuse what a job's spec could not hold."""
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        types = tokenizer("a", "a").get("token_type_ids", [])
    except Exception as error:
        raise UnsupportedModelError(f"its tokenizer does not load: {first_line(error)}") from error
    if tokenizer.chat_template:
        raise UnsupportedModelError("it puts each pair through a chat template")
    if types != sorted(types) or set(types) - {0, 1}:
        raise UnsupportedModelError(f"its token types, {types}, are not 0 and then 1")
    return Pairs(any(types), tokenizer.pad_token_id)


def _context(folder: Path, recipe: Recipe, positions: int | None, asked: int | None) -> int:
    """Return the longest input: as asked, or else the model's own maximum."""
    if asked and asked > (positions or asked):
        raise StartError(f"--context {asked} is beyond the model's {positions}")
    if not (own := asked or recipe.max_length):
        stated = read_json(folder / "tokenizer_config.json").get("model_max_length") or 0
        own = int(stated) if stated < MAX_STATED_LENGTH else None
    return min(filter(None, (own, positions)), default=USUAL_CONTEXT)


def _describe(
    folder: Path, settings: WorkerSettings, recipe: Recipe, encoder: Encoder, task: Kind
) -> Model:
    """Describe the model. The recipe decides what it gives, so it counts in the identity."""
    described = describe_model(folder, settings.served_name, encoder.vocabulary_size)
    name, identity = replace(described.name, prompts=recipe.prompts), described.identity
    parts = [identity.weights, *recipe.pooling]
    for module in recipe.modules:
        arithmetic = [module.config.get(each) for each in ("activation_function", "use_residual")]
        weights = digest_files([module.weights] if module.weights else [])
        parts += [module.kind, json.dumps(arithmetic), weights]
    tokenizer = Tokenizer.from_str(identity.tokenizer)
    if recipe.lowercases:
        own = [tokenizer.normalizer] if tokenizer.normalizer else []
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    identity = replace(
        identity,
        weights=digest_parts(parts),
        tokenizer=tokenizer.to_str(),
        task=task,
        dimensions=encoder.dimensions if task == "embed" else 0,
    )
    return Model(name.of_embedder(settings.matryoshka), identity)
