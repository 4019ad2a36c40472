"""Driving an engine that takes images, and asking transformers' own processor and model."""

import hashlib
import io
import sys
from functools import cached_property
from importlib import import_module
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer

from tests.tiny_models import EOS_ID
from tests.workers.engine.rig import Rig
from tokenspool.tasks.images.pixels import upright_rgb
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.checkpoints.description import describe_model
from tokenspool.workers.checkpoints.vision import image_processor, whole_config
from tokenspool.workers.engine.engine import Engine
from tokenspool.workers.engine.generation import Generation
from tokenspool.workers.engine.vision.encoder import ImageEncoder
from tokenspool.workers.engine.vision.loading import add_tower
from tokenspool.workers.engine.vision.prompt import PromptImages

FILES: dict[str, bytes] = {}


def stored(picture: Image.Image, kind: str = "PNG", **options) -> str:
    picture.save(file := io.BytesIO(), kind, **options)
    FILES[digest := hashlib.sha256(file.getvalue()).hexdigest()] = file.getvalue()
    return digest


def noise(width: int, height: int, seed: int = 0) -> str:
    """Store an image of coloured blotches, and return its digest."""
    small = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return stored(Image.fromarray(small).resize((width, height)))


class SeeingRig(Rig):
    def __init__(self, folder, kernels="auto", dtype="float32", **options):
        super().__init__(folder, kernels, dtype, **options)
        self.name = describe_model(folder, "tiny", self.loaded.vocabulary_size).name
        self.vision = self.name.vision
        self.encoder, self.loaded = add_tower(self.loaded, folder, self.vision, 1)

    def engine(self, kv_tokens=1024, step_tokens=256, **options):
        """Make an engine that has encoded nothing yet."""
        self.encoder = ImageEncoder(self.encoder.tower)
        return Engine(
            self.model, kv_tokens, step_tokens, mutual_rows=self.loaded.mutual_rows, **options
        )

    def spec(self, text, images, max_tokens=8, **options):
        """Build a job from a text that has {} for each image, as the API does."""
        sizes = [upright_rgb(FILES[digest]).size for digest in images]
        prompt = self.tokenizer.encode(text.format(*(self.vision.expand(*s) for s in sizes))).ids
        return JobSpec(prompt, max_tokens, images=images, **options)

    def job(self, key, spec, logged=(), read=FILES.__getitem__):
        images = PromptImages(spec, self.encoder, read) if spec.images else None
        return Generation(key, spec, self.vocabulary, (EOS_ID,), logged, images=images)

    def together(self, specs, engine=None):
        return super().together(specs, engine or self.engine())

    def alone(self, spec, engine=None, **job):
        return super().alone(spec, engine or self.engine(), **job)


class Original:
    """A checkpoint with its family's processor."""

    def __init__(self, folder):
        self._folder, self._config = folder, whole_config(folder)
        self.processor = _processor(folder, self._config)

    @cached_property
    def model(self):
        return AutoModelForImageTextToText.from_pretrained(self._folder, dtype=torch.float32)

    def inputs(self, text, pictures):
        marked = text.format(*[self.processor.image_token] * len(pictures))
        return self.processor(text=[marked], images=[pictures], return_tensors="pt")

    def greedy(self, text, images, count=8):
        """Return the prompt, the tokens that follow, and their log probabilities."""
        inputs = self.inputs(text, [upright_rgb(FILES[digest]) for digest in images])
        made = self.model.generate(
            **inputs,
            max_new_tokens=count,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        prompt = inputs["input_ids"][0].tolist()
        best = torch.cat(made.logits).log_softmax(1).amax(1).tolist()
        return prompt, made.sequences[0, len(prompt) :].tolist(), best


def _processor(folder, config):
    """Build it by hand, since those with videos would load only beside torchvision."""
    kind, tower, pixels = config.model_type, config.vision_config, image_processor(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if kind in ("idefics3", "smolvlm"):
        tokens = (tower.image_size // tower.patch_size // config.scale_factor) ** 2
        return transformers.Idefics3Processor(pixels, tokenizer, image_seq_len=tokens)
    if tower.model_type == "pixtral":
        # Its module takes one function from that for torchvision, which Pillow's has too.
        package = "transformers.models.pixtral"
        on_pillow = import_module(f"{package}.image_processing_pil_pixtral")
        with patch.dict(sys.modules, {f"{package}.image_processing_pixtral": on_pillow}):
            processor = import_module(f"{package}.processing_pixtral").PixtralProcessor
        merge = getattr(config, "spatial_merge_size", 1)
        return processor(pixels, tokenizer, tower.patch_size, merge)
    if kind == "llava":
        return transformers.LlavaProcessor(
            pixels, tokenizer, tower.patch_size, "default", num_additional_image_tokens=1
        )
    if kind == "gemma3":
        names = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>"}
        names["eoi_token"] = "<end_of_image>"
        tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=names)
        return transformers.Gemma3Processor(pixels, tokenizer, None, config.mm_tokens_per_image)

    class WithoutVideos(transformers.Qwen2_5_VLProcessor):
        def check_argument_for_proper_class(self, *_):
            return None

    return WithoutVideos(pixels, tokenizer)
