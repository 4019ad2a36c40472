"""Adding its vision tower to a loaded text model."""

from dataclasses import replace
from pathlib import Path

from tokenspool.errors import StartError, first_line
from tokenspool.tasks.models.vision import Vision
from tokenspool.workers.checkpoints.files import base_of
from tokenspool.workers.checkpoints.vision import whole_config
from tokenspool.workers.engine.loading.adapter import Adapter
from tokenspool.workers.engine.loading.loader import LoadedModel
from tokenspool.workers.engine.memory.budget import in_units
from tokenspool.workers.engine.memory.devices import meter_for, return_freed_memory
from tokenspool.workers.engine.vision.encoder import ImageEncoder
from tokenspool.workers.engine.vision.footprint import tower_bytes, working_bytes
from tokenspool.workers.engine.vision.tower import Tower


def add_tower(
    loaded: LoadedModel, folder: Path, vision: Vision, threads: int
) -> tuple[ImageEncoder, LoadedModel]:
    """Return an encoder on the model's first device, and the sizes of both together.

    A `StartError` says why the model can take only text.
    """
    kernels, (first, *others) = loaded.model.kernels, loaded.shards
    if loaded.model.name != "fused":
        raise StartError("Its text model has no fused forward pass; try --engine vllm.")
    if base_of(folder) and Adapter(folder).changes_tower:
        raise StartError("Its adapter changes the vision tower; merge it into its base first.")
    on_gpu = kernels.device.type == "cuda"
    try:
        whole = whole_config(folder)
        size = tower_bytes(whole, kernels.dtype)
        if size > (free := meter_for(kernels.device).free()):
            raise MemoryError(f"it takes {in_units(size)}, and {in_units(free)} is free")
        tower = Tower(folder, vision, kernels, threads)
    except Exception as error:
        raise StartError(f"Its vision tower does not load: {first_line(error)}") from error
    return_freed_memory()
    first = first._replace(weights_bytes=first.weights_bytes + size)
    return ImageEncoder(tower), replace(
        loaded,
        shards=(first, *others),
        image_bytes=working_bytes(whole, vision, kernels.dtype, on_gpu, loaded.context_length),
        mutual_rows=tower.mutual_rows,
    )
