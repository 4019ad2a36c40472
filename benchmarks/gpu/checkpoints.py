"""Checkpoints of Qwen3's shapes, with random weights and a made-up tokenizer."""

import json
import math
import os
import string
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Sizes = dict[str, tuple[int, ...]]

END = "<|endoftext|>"
FIRST_WORD = 257  # The end of a text and the 256 bytes come first.
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
INDEX = "model.safetensors.index.json"
# The 8B shape's layers add about 15 to each value of the state. An embedding of this size is then
# still several times as close to the last state as any other token's is.
COUNTING_EMBEDDING = 8.0
WRITERS = 8


@dataclass(frozen=True)
class Shape:
    name: str
    hidden: int
    mlp: int  # of each expert, if there are any
    layers: int
    heads: int
    kv_heads: int
    experts: int = 0
    chosen_experts: int = 0
    head_size: int = 128
    vocabulary: int = 151_936
    deviation: float = 0.02
    # A model with this one's layers, and an embedding and a head that make it count: its greedy
    # token is always the id after the last one. It does all the arithmetic of any other model.
    counts_with: "Shape | None" = None

    def counting(self) -> "Shape":
        return replace(self, name=f"{self.name}-counting", counts_with=self)

    def shrunk(self) -> "Shape":
        """Return a model of the same kind that a CPU runs at once."""
        if self.counts_with:
            return self.counts_with.shrunk().counting()
        experts = min(self.experts, 4), min(self.chosen_experts, 2)
        return Shape(f"tiny-{self.name}", 64, 96, 2, 4, 2, *experts, 16, 1024, 0.16)

    @property
    def weights_bytes(self) -> int:
        return _bytes_of(self.shards())

    @property
    def own_bytes(self) -> int:
        """What its files add to a disk. A model that counts links to the other's layers."""
        return _bytes_of(self.shards()[: 1 if self.counts_with else None])

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * 2 * self.layers * self.kv_heads * self.head_size

    def shards(self) -> list[Sizes]:
        """Return the tensors of each file: first the embedding and the head, then each layer."""
        table = self.vocabulary, self.hidden
        ends: Sizes = {EMBEDDING: table, HEAD: table, "model.norm.weight": (self.hidden,)}
        layer = self._layer().items()
        return [
            ends,
            *({f"model.layers.{n}.{k}.weight": v for k, v in layer} for n in range(self.layers)),
        ]

    def config(self) -> dict[str, Any]:
        dense = {
            "architectures": ["Qwen3ForCausalLM"],
            "model_type": "qwen3",
            "dtype": "bfloat16",
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 40_960,
            "rope_theta": 1e6,
            "tie_word_embeddings": False,
            "eos_token_id": 0,
        }
        mixture = {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "moe_intermediate_size": self.mlp,
            "num_experts": self.experts,
            "num_experts_per_tok": self.chosen_experts,
            "norm_topk_prob": True,
        }
        return dense | mixture if self.experts else dense

    def _layer(self) -> Sizes:
        hidden = self.hidden
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        sizes: Sizes = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_norm": (self.head_size,),
            "self_attn.k_norm": (self.head_size,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
        }
        if self.experts:
            sizes["mlp.gate"] = self.experts, hidden
        for mlp in [f"mlp.experts.{n}" for n in range(self.experts)] or ["mlp"]:
            sizes[f"{mlp}.gate_proj"] = sizes[f"{mlp}.up_proj"] = self.mlp, hidden
            sizes[f"{mlp}.down_proj"] = hidden, self.mlp
        return sizes


QWEN3_8B = Shape("Qwen3-8B", 4096, 12_288, 36, 32, 8)
QWEN3_1_7B = Shape("Qwen3-1.7B", 2048, 6144, 28, 16, 8)
QWEN3_0_6B = Shape("Qwen3-0.6B", 1024, 3072, 28, 16, 8)
QWEN3_30B_A3B = Shape("Qwen3-30B-A3B-12-layers", 2048, 768, 12, 32, 4, 128, 8)


def words(vocabulary: int) -> list[str]:
    """Return the text of each token from FIRST_WORD on."""
    spellings = islice(product(string.ascii_lowercase, repeat=4), vocabulary - FIRST_WORD)
    return [" " + "".join(letters) for letters in spellings]


def write(shape: Shape, parent: Path, device: torch.device) -> Path:
    """Write a checkpoint into a folder of its name, unless it is there, and return the folder."""
    folder = parent / shape.name
    if (folder / INDEX).exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    shards = shape.shards()
    files = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    own = len(files)
    if shape.counts_with:
        own, base = 1, write(shape.counts_with, parent, device)
        for file in files[own:]:
            (folder / file).unlink(missing_ok=True)
            (folder / file).hardlink_to(base / file)
    with ThreadPoolExecutor(WRITERS) as pool:
        paths = [folder / file for file in files[:own]]
        list(pool.map(partial(_write_shard, shape, device), range(own), shards, paths))
    if device.type == "cuda":
        torch.cuda.empty_cache()
    _write_tokenizer(folder, shape.vocabulary)
    (folder / "config.json").write_text(json.dumps(shape.config()))
    homes = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
    index = {"metadata": {"total_size": shape.weights_bytes}, "weight_map": homes}
    (folder / INDEX).write_text(json.dumps(index))
    return folder


def flush(folder: Path) -> None:
    """Wait until a checkpoint is on its disk, since Redis's writes would queue behind it."""
    for file in folder.glob("*.safetensors"):
        with file.open("rb") as content:
            os.fsync(content.fileno())


def _bytes_of(shards: list[Sizes]) -> int:
    return 2 * sum(math.prod(size) for shard in shards for size in shard.values())


def _write_shard(shape: Shape, device: torch.device, seed: int, sizes: Sizes, file: Path) -> None:
    dice = torch.Generator(device).manual_seed(seed)

    def draw(size: tuple[int, ...]) -> torch.Tensor:
        values = torch.ones(size, dtype=torch.bfloat16, device=device)
        is_norm = len(size) == 1
        return (values if is_norm else values.normal_(0, shape.deviation, generator=dice)).cpu()

    tensors = {name: draw(size) for name, size in sizes.items()}
    if shape.counts_with:
        signs = tensors[EMBEDDING].sign_()
        tensors[HEAD] = signs.roll(1, dims=0).mul_(shape.deviation)
        signs.mul_(COUNTING_EMBEDDING)
    save_file(tensors, file, {"format": "pt"})


def _write_tokenizer(folder: Path, vocabulary: int) -> None:
    spaced = (word.replace(" ", "Ġ") for word in words(vocabulary))
    pieces = [END, *sorted(pre_tokenizers.ByteLevel.alphabet()), *spaced]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(folder / "tokenizer.json"))
    described = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(described))
