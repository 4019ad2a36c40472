"""Publishing a model with no device, so that it takes jobs before its first worker has run."""

import logging
from dataclasses import replace

from tokenspool.errors import StartError, first_line
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.jobs.spec import ABILITIES, IMAGE_ABILITIES
from tokenspool.tasks.models.model import Model, Offer
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.start import connect_to_serve
from tokenspool.workers.checkpoints.gguf.files import is_gguf
from tokenspool.workers.choice import choose_by_options
from tokenspool.workers.main import prepare_imports

log = logging.getLogger(__name__)


class NeedsWorkerError(Exception):
    """The model's identity is known only once a worker has loaded it."""


def publish_ahead(settings: WorkerSettings) -> None:
    """Store the model as a worker with these settings would. That worker's offer replaces ours."""
    prepare_imports(with_torch=True, with_triton=False)
    registry = Registry(connect_to_serve(settings))
    choice = choose_by_options(settings)
    try:
        model, offer = _foresee(choice.settings if choice else settings)
    except NeedsWorkerError as reason:
        log.info("%s takes jobs once a worker has loaded it, as %s", settings.served_name, reason)
        return
    # What a worker has offered is better than a forecast.
    known = registry.catalog().models.get(model.name.id)
    if not known or known.queue != model.queue:
        registry.publish(model, offer)
    log.info("%s takes jobs", settings.served_name)


def _foresee(settings: WorkerSettings) -> tuple[Model, Offer]:
    from tokenspool.workers.checkpoints.files import find_config, is_adapter
    from tokenspool.workers.checkpoints.task import task_of

    if is_gguf(settings.model):
        raise NeedsWorkerError("a GGUF file's identity depends on its engine")
    if settings.engine_url or settings.engine_quantization or settings.engine == "llama-server":
        raise NeedsWorkerError("only its engine can tell what it serves")
    folder = find_config(settings.model, settings.revision)
    if is_adapter(folder) or settings.served_name in (a.split("=")[0] for a in settings.adapter):
        raise NeedsWorkerError("it is an adapter")
    if task_of(settings, folder) == "generate":
        return _foresee_generating(settings)

    from tokenspool.workers.engine.memory.host import memory_limit
    from tokenspool.workers.pooling.loading import least_bytes, load_pooling_model

    if settings.is_outside or least_bytes(folder, settings, on_gpu=False) > memory_limit():
        raise NeedsWorkerError("its vectors cannot be made here")
    source = load_pooling_model(folder, replace(settings, device="cpu", kernels="plain"))
    name = replace(source.model.name, truncation=settings.truncation)
    return Model(name, source.model.identity), source.offer


def _foresee_generating(settings: WorkerSettings) -> tuple[Model, Offer]:
    """Describe it from its small files. No weights are fetched."""
    import transformers

    from tokenspool.workers.checkpoints.files import find_config
    from tokenspool.workers.engine.models.config import context_length
    from tokenspool.workers.engine.quantization.recipes import LABELS
    from tokenspool.workers.outside.description import describe_without_weights
    from tokenspool.workers.outside.engines.registry import ENGINES

    model = describe_without_weights(settings)
    if not (context := settings.context):
        folder = find_config(settings.model, settings.revision)
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError, KeyError) as error:
            raise StartError(f"give --context for {settings.model}: {first_line(error)}") from error
        if not (context := context_length(config)):
            raise NeedsWorkerError("its config states no context")
    engine = settings.engine if settings.is_outside else "builtin"
    abilities = ENGINES[engine].client.abilities if settings.is_outside else ABILITIES
    offer = Offer(context, engine, abilities + IMAGE_ABILITIES * bool(model.name.vision))
    label = LABELS[settings.quantize] if settings.quantize else ""
    name = replace(model.name, truncation=settings.truncation)
    return Model(name, replace(model.identity, quantization=label)), offer
