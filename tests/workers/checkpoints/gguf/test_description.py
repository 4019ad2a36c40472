import io
import json
import random
import struct
import subprocess
import sys

import gguf
import numpy
import pytest
import sentencepiece
from huggingface_hub import constants, hf_hub_download
from tokenizers import Tokenizer

from benchmarks.rig import ROOT
from tests.tiny_models import WORDS
from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import DEFAULT_MODEL
from tokenspool.workers.checkpoints.gguf.description import describe_gguf
from tokenspool.workers.checkpoints.gguf.files import find_gguf

PIECES = [*WORDS.split(), *" \n\t'.,!?09é日🦊", "   ", "\r\n", "'s", "'LL", "1234567", "e\u0301"]
SMALL = {"model": "gpt2", "pre": "llama-bpe", "tokens": ["a", "b", "ab"], "merges": ["a b"]}


def texts(*more):
    draw = random.Random(1)
    return ["".join(draw.choices([*PIECES, *more, *" " * 20], k=n % 30)) for n in range(600)]


def write(file, fields, weight=0.0, **metadata):
    """`fields` are the tokenizer's."""
    writer = gguf.GGUFWriter(file, "llama")
    for key, value in ({f"tokenizer.ggml.{k}": v for k, v in fields.items()} | metadata).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name in ("first", "second"):
        writer.add_tensor(name, numpy.full(64, weight, "float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def tokenizer_of(file):
    return Tokenizer.from_str(describe_gguf(file, "m").identity.tokenizer)


def test_a_summary_has_the_files_family_precision_and_count_of_weights(tmp_path):
    file = write(tmp_path / "m.gguf", SMALL, **{"general.file_type": 15})
    known = {"format": "gguf", "family": "llama", "precision": "Q4_K_M", "parameters": 128}
    assert describe_gguf(file, "m").identity.summary == known | {"width": 0}


def test_smollm2_s_tokenizer_comes_back_the_same(tmp_path):
    try:
        original = Tokenizer.from_file(hf_hub_download(DEFAULT_MODEL, "tokenizer.json"))
    except OSError as error:
        pytest.skip(f"{DEFAULT_MODEL} could not be downloaded: {error}")
    ids, added = range(original.get_vocab_size()), original.get_added_tokens_decoder()
    fields = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": list(map(original.id_to_token, ids)),
        "token_type": [3 if each in added else 1 for each in ids],
        "merges": list(map(" ".join, json.loads(original.to_str())["model"]["merges"])),
        "bos_token_id": 1,
        "add_bos_token": False,
    }
    rebuilt = tokenizer_of(write(tmp_path / "m.gguf", fields))
    for text in texts("<|im_end|>"):
        assert rebuilt.encode(text).ids == original.encode(text).ids, text
    assert rebuilt.decode(ids) == original.decode(ids)


def test_a_sentencepiece_tokenizer_comes_back_the_same(tmp_path):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(each.replace("🦊", "") for each in texts()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    original, ids = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue()), range(700)
    fields = {
        "model": "llama",
        "tokens": list(map(original.id_to_piece, ids)),
        "scores": list(map(original.get_score, ids)),
        "token_type": [2, 3, 3, *(6 if original.is_byte(each) else 1 for each in ids[3:])],
        "bos_token_id": 1,
    }
    rebuilt = tokenizer_of(write(tmp_path / "m.gguf", fields))
    for text in texts():
        assert (encoded := rebuilt.encode(text).ids) == original.encode(text, add_bos=True), text
        assert rebuilt.decode(encoded) == text


def test_the_ends_the_templates_and_the_sampling_defaults_are_read(tmp_path):
    tokens = ["a", "b", "ab", "<s>", "<|end|>", "<|return|>", "<|call|>", "<stop>", "<think>"]
    ids = {"bos_token_id": 3, "eos_token_id": 5, "eot_token_id": 7, "padding_token_id": 99}
    fields = SMALL | ids | {"tokens": tokens, "token_type": [1, 1, 1, 3, 3, 3, 3, 3, 4]}
    more = {"tokenizer.chat_template": "x", "tokenizer.chat_template.tool_use": "y"}
    file = write(tmp_path / "m.gguf", fields, **more, **{"general.sampling.temp": 0.6})
    model, tokenizer = describe_gguf(file, "m"), tokenizer_of(file)
    assert (model.identity.eos_ids, model.identity.vocabulary_size) == ([5, 6, 7], 9)
    assert model.name.special_tokens == {"bos_token": "<s>", "eos_token": "<|return|>"}
    assert model.name.chat_template == {"default": "x", "tool_use": "y"}
    assert model.name.defaults == {"temperature": 0.6}
    assert tokenizer.encode("ab<think><stop>").ids == [3, 2, 8, 7]
    assert tokenizer.decode([3, 2, 8, 7]) == "ab<think>"


@pytest.mark.parametrize(
    ("texts", "named", "ends"),
    [
        ("<|end|> <|flush|> <|calls|>", {}, "<|flush|> <|calls|>"),
        ("<|end|> <|return|>", {}, "<|end|> <|return|>"),
        ("<|fim_middle|> <|fim_pad|> <reponame> </s>", {}, "<|fim_pad|> <reponame> </s>"),
        ("<own> [PAD] <|file_sep|>", {"fim_pad_token_id": 4}, "<own> <|file_sep|>"),
        ("</s> <|tool_response>", {}, "<|tool_response>"),
        ("<｜end▁of▁sentence｜> [e~[", {"eot_token_id": 99}, "<｜end▁of▁sentence｜> [e~["),
    ],
)
def test_the_ends_are_those_of_llama_cpp(tmp_path, texts, named, ends):
    tokens = [*SMALL["tokens"], "<stop>", *texts.split()]
    file = write(tmp_path / "m.gguf", SMALL | named | {"tokens": tokens, "eos_token_id": 3})
    found = describe_gguf(file, "m").identity.eos_ids
    assert [tokens[each] for each in found] == ["<stop>", *ends.split()]


def test_the_ends_are_found_by_their_text_except_one_that_closes_only_a_message(tmp_path):
    tokens = [*SMALL["tokens"], "<|im_end|>", "<|end|>", "<|flush|>", "<|calls|>", "<|fim_pad|>"]
    model = describe_gguf(write(tmp_path / "m.gguf", SMALL | {"tokens": tokens}), "m")
    assert model.identity.eos_ids == [3, 5, 6, 7]


def test_the_identity_follows_the_weights_of_every_part(tmp_path):
    def identity(stem, weight):
        write(tmp_path / f"{stem}-00001-of-00002.gguf", SMALL)
        return describe_gguf(write(tmp_path / f"{stem}-00002-of-00002.gguf", {}, weight), "m").queue

    assert identity("a", 1.0) == identity("b", 1.0) != identity("c", 2.0)
    (tmp_path / "a-00002-of-00002.gguf").unlink()
    with pytest.raises(StartError, match=r"a-00002-of-00002\.gguf is missing"):
        describe_gguf(tmp_path / "a-00001-of-00002.gguf", "m")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "is not a GGUF file"),
        (lambda data: b"<html>" + data, "is not a GGUF file"),
        (lambda data: data[:100], "ends within its header"),
        (lambda data: data[:-400], "ends before its last tensor"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "version as 50331648"),
        (lambda data: data[:16] + b"\xff" * 8 + data[24:], "is damaged"),
        (lambda data: data.replace(b"a b", b"a c"), "the tokenizer in .* is damaged"),
        (lambda data: data.replace(b"ggml.tokens", b"ggml.others"), "has no tokenizer"),
        (lambda data: data.replace(b"ggml.pre", b"ggml.old"), "unnamed pre-tokenizer.*newer"),
        (lambda data: data.replace(b"llama-bpe", b"brand-new"), "'brand-new'.*--engine-url"),
    ],
)
def test_a_file_that_cannot_be_used_gets_one_line_with_the_cause(tmp_path, damage, cause):
    file = write(tmp_path / "m.gguf", SMALL)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(StartError, match=cause) as refusal:
        describe_gguf(file, "m")
    assert str(file) in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_no_damaged_byte_of_a_header_ends_in_a_traceback(tmp_path):
    file = write(tmp_path / "m.gguf", SMALL | {"bos_token_id": 0, "token_type": [1, 1, 1]})
    sound, refused = file.read_bytes(), 0
    for at in range(len(sound) - 512):
        file.write_bytes(sound[:at] + bytes([sound[at] ^ 0x89]) + sound[at + 1 :])
        try:
            describe_gguf(file, "m")
        except StartError:
            refused += 1
    assert refused > 100


def test_reading_a_file_imports_neither_torch_nor_transformers(tmp_path):
    code = (
        "import pathlib, sys;"
        "from tokenspool.workers.checkpoints.gguf.description import describe_gguf;"
        "describe_gguf(pathlib.Path(sys.argv[1]), 'm');"
        "sys.exit(bool({'torch', 'transformers'} & sys.modules.keys()))"
    )
    file = write(tmp_path / "m.gguf", SMALL)
    subprocess.run([sys.executable, "-c", code, file], cwd=ROOT, check=True)


def test_a_quantization_is_picked_from_a_repository_in_the_hub_s_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    folder = tmp_path / "models--org--m" / "snapshots" / (commit := "a" * 40)
    parts = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    for name in ("m.q4_0.gguf", "m-Q4_0_4_4.gguf", "m-BF16.gguf", "mmproj-F16.gguf", *parts):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    assert find_gguf("org/m:Q4_0", commit) == folder / "m.q4_0.gguf"
    assert find_gguf("org/m:q8_0", commit) == folder / parts[0]
    with pytest.raises(StartError, match=r"named like \*-F16.gguf, and has none"):
        find_gguf("org/m:F16", commit)
