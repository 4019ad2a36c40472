"""Tiny random embedders and rerankers, laid out as sentence-transformers saves them."""

import json
import string
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.tiny_models import WORDS

WIDTH, POSITIONS = 64, 48
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
LETTERS = [*string.ascii_lowercase]
PIECES = [*SPECIALS, *LETTERS, *(f"##{each}" for each in LETTERS), *".,:#", *WORDS.split()]
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": POSITIONS,
    "vocab_size": len(PIECES),
    "pad_token_id": 0,
}


def wordpiece_tokenizer(lowercase=True):
    vocabulary = {piece: number for number, piece in enumerate(PIECES)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    return tokenizer


def write_json(file, value):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(value))


def add_to_config(folder, **more):
    file = folder / "config.json"
    write_json(file, json.loads(file.read_text()) | more)


def save_modules(folder, *modules):
    """Each module after the Transformer is its kind, its config, and any weights."""
    listed = [{"name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config, *weights) in enumerate(modules, 1):
        path, named = f"{number}_{kind}", f"sentence_transformers.models.{kind}"
        listed.append({"name": str(number), "path": path, "type": named})
        if config:
            write_json(folder / path / "config.json", config)
        if weights:
            from safetensors.torch import save_file

            save_file(weights[0], folder / path / "model.safetensors")
    write_json(folder / "modules.json", listed)


def pooling(mode="mean", **more):
    return "Pooling", {"word_embedding_dimension": WIDTH, "pooling_mode": mode, **more}


def save_tiny_embedder(folder, family="bert", lowercase=True, **config):
    """Write a float32 encoder with mean pooling, whose vectors have a length of 1."""
    from transformers import AutoModel

    _save_model(folder := Path(folder), AutoModel, family, config)
    _save_tokenizer(folder, lowercase)
    flagged = {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": True}
    save_modules(folder, ("Pooling", flagged), ("Normalize", {}))
    return folder


def save_tiny_reranker(folder, family="bert", has_types=True, **config):
    """Write a float32 cross-encoder, which has none of the files of sentence-transformers."""
    from transformers import AutoModelForSequenceClassification

    names = ["input_ids", "attention_mask", *["token_type_ids"] * has_types]
    _save_model(folder, AutoModelForSequenceClassification, family, config | {"num_labels": 1})
    _save_tokenizer(folder, True, model_input_names=names)
    return folder


def _save_model(folder, kind, family, config):
    import torch
    from transformers import AutoConfig

    with torch.random.fork_rng():
        torch.manual_seed(0)
        sizes = SIZES | {"initializer_range": 0.2} | config
        kind.from_config(AutoConfig.for_model(family, **sizes)).save_pretrained(folder)


def _save_tokenizer(folder, lowercase, **more):
    wordpiece_tokenizer(lowercase).save(str(folder / "tokenizer.json"))
    described = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"}
    write_json(folder / "tokenizer_config.json", described | more)


def save_embedder_as_gguf(folder, file):
    """`folder` holds a BERT of `save_tiny_embedder`."""
    import gguf
    from safetensors.numpy import load_file

    writer = gguf.GGUFWriter(file, "bert")
    writer.add_block_count(SIZES["num_hidden_layers"])
    writer.add_context_length(POSITIONS)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(SIZES["intermediate_size"])
    writer.add_head_count(SIZES["num_attention_heads"])
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_token_type_count(2)
    writer.add_tokenizer_model("bert")
    words = PIECES[len(SPECIALS) :]
    marked = [each[2:] if each.startswith("##") else f"▁{each}" for each in words]
    writer.add_token_list(SPECIALS + marked)
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL] * len(SPECIALS) + [kinds.NORMAL] * len(words))
    for number, name in enumerate(("pad", "unk", "bos", "sep", "mask")):
        getattr(writer, f"add_{name}_token_id")(number)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, SIZES["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        if not name.startswith("pooler"):
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight", ".bias"]), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file
