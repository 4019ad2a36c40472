"""A model's own image processor and vision tower, from transformers: from a picture to its rows."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL.Image import Image
from torch import Tensor, nn

from tokenspool.tasks.models.vision import Vision
from tokenspool.workers.checkpoints.files import find_file
from tokenspool.workers.checkpoints.vision import image_processor, whole_config
from tokenspool.workers.engine.kernels.cpu.kernels import NativeKernels
from tokenspool.workers.engine.kernels.cpu.tower import FullAttention, use_native_layers
from tokenspool.workers.engine.kernels.interface import Kernels
from tokenspool.workers.engine.loading.weights import quiet_transformers
from tokenspool.workers.engine.models.linears import unmap_checkpoint
from tokenspool.workers.engine.vision.footprint import mutual_rows, tower_config

ATTENTION = "tokenspool_tower"
TEXT_MODELS = ("language_model", "text_model")
MIN_TURN_SECONDS = 0.02


class Tower:
    """It takes one image at a time, so an image's rows depend on nothing else."""

    def __init__(self, folder: Path, vision: Vision, kernels: Kernels, threads: int):
        whole = whole_config(folder)
        self.vision, self.mutual_rows = vision, mutual_rows(whole)
        self._kernels, self._processor = kernels, image_processor(folder)
        self._options: dict[str, Any] = {}
        if vision.layout == "lines":
            self._options["patch_size"] = {"height": vision.edge, "width": vision.edge}
        elif vision.layout == "tiles":
            self._options["do_pad"] = False  # They have one size, and it would only copy them.
        elif whole.model_type == "gemma3":
            self._options["do_pan_and_scan"] = False  # as its processor has it
        self._model = _read(find_file(folder, "config.json").parent, whole, kernels.dtype)
        self._is_native = isinstance(kernels, NativeKernels)
        # The native kernels have their own threads, and torch's last bits may follow its number.
        self._threads = 1 if self._is_native else threads
        attend: Callable[..., Tensor] = _attend_in_torch
        if isinstance(kernels, NativeKernels):
            use_native_layers(self._model, kernels)
            attend = FullAttention(kernels)
        elif kernels.device.type == "cpu":
            unmap_checkpoint(self._model)
        self._model.to(kernels.device)
        self._check: Callable[[], None] = lambda: None
        self._is_idle = threading.Event()
        self._is_idle.set()

        def checked(*inputs: Any) -> Tensor:
            self._check()
            return attend(*inputs)

        for module in self._model.modules():
            module.attend_in_tower = checked
            if hasattr(module, "config"):
                module.config._attn_implementation = ATTENTION

    def enter_thread(self) -> None:
        torch.set_num_threads(self._threads)
        if (device := self._kernels.device).type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.set_stream(torch.cuda.Stream(device))  # Steps run beside it.

    @torch.inference_mode()
    def encode(self, picture: Image, check: Callable[[], None] = lambda: None) -> Tensor:
        """Return a row for each placeholder, on the host. `check` may raise, to stop it."""
        inputs = self._processor(images=[picture], return_tensors="pt", **self._options)
        device, pixels = self._kernels.device, inputs["pixel_values"]
        sizes = {n: inputs[n].to(device) for n in ("image_sizes", "image_grid_thw") if n in inputs}
        # A CPU is as fast with one tile as with all, which would take as many times the memory.
        is_tiled = self.vision.layout == "tiles" and device.type == "cpu"
        rows, self._check = [], check
        self._is_idle.clear()
        try:
            for part in pixels.split(1, dim=1) if is_tiled else [pixels]:
                part = part.to(device, self._kernels.activation_dtype)
                made = self._model.get_image_features(part, **sizes, return_dict=True)
                rows += [each.flatten(0, -2) for each in made.pooler_output]
        finally:
            self._is_idle.set()
        return torch.cat(rows).to("cpu", self._kernels.dtype)

    def take_turn(self, seconds: float) -> None:
        """Keep the engine's thread waiting while an image is encoded, for as long as its step took.

        The native kernels' threads serve one caller at a time, and a step would get them far more.
        """
        if self._is_native and not self._is_idle.is_set():
            self._is_idle.wait(max(seconds, MIN_TURN_SECONDS))


def _read(folder: Path, whole: Any, dtype: torch.dtype) -> Any:
    transformers.AttentionInterface.register(ATTENTION, _attend)
    with quiet_transformers():
        outcome: Any = transformers.AutoModelForImageTextToText.from_pretrained(
            folder,
            config=tower_config(whole),
            dtype=dtype,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    model, report = outcome
    lacking = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    if own := sorted(n for n in lacking if not any(p in n for p in (*TEXT_MODELS, "lm_head"))):
        raise ValueError(f"its vision tower lacks {len(own)} weights in floats, such as {own[0]}")
    for name in TEXT_MODELS:
        setattr(model.model, name, None)
    return model.model.eval().requires_grad_(False)


def _attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, scaling: float, **__: Any
) -> tuple[Tensor, None]:
    """One image has no padding, so every patch sees all that it is given, and no mask is needed."""
    attend: Any = module.attend_in_tower
    return attend(q, k, v, scaling), None


def _attend_in_torch(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    mixed = nn.functional.scaled_dot_product_attention(q, k, v, scale=scale)
    return mixed.transpose(1, 2).contiguous()
